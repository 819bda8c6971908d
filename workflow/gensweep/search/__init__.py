"""`gensweep tune`: proposes candidates, and runs each through `run_sweep`."""
