"""Engines' environments, and a job's handle on the process that generates."""
