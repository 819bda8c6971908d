"""Expanding a config into cells and jobs, once, in the main process. Imports no engine."""
