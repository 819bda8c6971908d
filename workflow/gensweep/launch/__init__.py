"""Starting Snakemake on a sweep, and what its rules need: SLURM, conda and the terminal."""
