"""The cache, its keys and locks, and the Hub."""
