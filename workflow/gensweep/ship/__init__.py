"""Writing a directory that runs one cell without gensweep or its cache."""
