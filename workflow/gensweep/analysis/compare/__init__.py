"""`gensweep compare`: what changed between two sweeps, and whether CI should fail on it."""
