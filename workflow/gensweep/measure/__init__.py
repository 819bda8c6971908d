"""Timing a cell: its batches, when to stop, and whether anything disturbed it."""
