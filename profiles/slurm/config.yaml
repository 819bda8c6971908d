# Run a sweep on a SLURM cluster, from a login node:
#
#     gensweep run my.yaml --profile profiles/slurm
#
# The working directory, the cache, the models and Python must be on a file system that nodes share.
executor: slurm
jobs: 32  # in the queue at once
local-cores: 2  # for downloads, tokenizing and the report, which run on the login node
retries: 2  # each with twice the memory and twice the time
keep-going: true
latency-wait: 60  # seconds that a node's files may take to appear on the login node
slurm-jobname-prefix: gensweep

# Uncomment what your cluster needs. Timings are cached by the hardware that these ask for, so
# choose a partition or a constraint whose nodes are all alike.
default-resources:
  cpus_per_job: 4  # for exports and quality checks. Timed jobs take a whole node.

  # What a job with a GPU holds while it is timed. `node` is the whole node. `gpu` is one GPU and
  # a few CPUs, which starts sooner, but other jobs on the node can slow it. The results say which.
  gpu_allocation: node

  # slurm_account: my_project
  # slurm_partition: cpu  # default: the cluster's own
  # constraint: avx512  # node features, as in `sbatch --constraint`
  # timed_partition: cpu_whole  # for timed jobs without a GPU, where whole nodes have their own

  # For jobs with a GPU. The first two default to slurm_partition and constraint.
  # gpu_partition: gpu
  # gpu_constraint: nvlink
  # gpu_model: a100  # as in `sbatch --gpus=a100:1`

# Memory and time are estimated from the model's size. To set them yourself:
# set-resources:
#   export_artifact: {mem_mb: 64000 * attempt, runtime: 120}

# On a cluster without an accounting database (`sacct` fails), Snakemake would wait forever:
# slurm-status-command: squeue
