"""Errors, records, statistics and the machine. Every other package may import these."""
