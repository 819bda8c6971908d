"""One module per rule: what its job reads, and the work that it does."""
