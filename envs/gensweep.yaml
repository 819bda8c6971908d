# The environment of `snakemake --sdm conda`. gensweep.post-deploy.sh installs the libraries.
# `make lock` writes the lock's checksum below, so that Snakemake rebuilds this when it changes.
# lock: 2476724508 5077
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
