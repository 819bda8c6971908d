"""gensweep against its peers. `make bench` runs them all; docs/performance.md has the figures."""
