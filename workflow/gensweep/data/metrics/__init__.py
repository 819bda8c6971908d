"""Scores of generated text against a dataset's references."""
