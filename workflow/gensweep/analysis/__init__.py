"""Pure functions from records to rows, answers and comparisons."""
