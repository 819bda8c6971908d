"""The kinds of directory that prepare_model writes."""
