"""Prompt files, their layouts and templates, tokenization, and task metrics."""
