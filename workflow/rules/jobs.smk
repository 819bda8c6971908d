# The functions through which every rule reads its planned job.

import sys

from gensweep.core.gpu import list_gpus
from gensweep.launch import cluster, conda_env, relay
from gensweep.core.machine import get_memory_mb
from gensweep.plan.graph import JOBS_ROOT
from gensweep.specs.job import read_wiring

CONDA_ENV = str(ROOT / "envs" / "gensweep.yaml")
RUN = "{params.python:q} {params.script:q} {output:q} {log:q} {params.cpu_share}"
if ON_NODE:
    RUN = f"{RUN} {cluster.count_retries_left(ARGS.attempt)} 2>> {{log:q}}{relay.SUFFIX}"

CORES = PROFILE.cpus if ON_CLUSTER else workflow.resource_settings.cores or 1
PARALLEL_THREADS = CORES if ON_CLUSTER else min(max(1, CORES // 2), 8)

if not ON_CLUSTER and "mem_mb" not in workflow.global_resources:
    workflow.register_resource("mem_mb", int(0.8 * get_memory_mb()))

# On one machine, each GPU's memory is a resource. A cluster's scheduler hands out its own.
GPU_MEMORY_MB = [] if ON_CLUSTER else [gpu.memory_mb for gpu in list_gpus()]
for gpu_index, gpu_memory_mb in enumerate(GPU_MEMORY_MB):
    if f"gpu{gpu_index}_mem_mb" not in workflow.global_resources:
        workflow.register_resource(f"gpu{gpu_index}_mem_mb", gpu_memory_mb)


wildcard_constraints:
    sweep=r"[\w.-]+",
    job=r"[\w.-]+",


def get_manifest(stage):
    return f"{JOBS_ROOT}/{{sweep}}/{stage}/{{job}}.done"


def get_log(stage):
    return f"{JOBS_ROOT}/{{sweep}}/logs/{stage}/{{job}}.log"


def get_planned(stage, key):
    """An input or resource function that gives the job's `key`."""
    return lambda wildcards: read_wiring(Path(get_manifest(stage).format(**wildcards)))[key]


def get_timing_priority(wildcards):
    """The smallest model is usually the fastest. Timed first, it lets slow ones stop early."""
    return -get_planned("measure_speed", "mem_mb")(wildcards)


def read_requirements(stage, wildcards):
    return cluster.JobRequirements.read(Path(get_manifest(stage).format(**wildcards)))


def get_resources(stage):
    """A job's resources. Memory and time double on each retry, up to what exists."""

    def double_on_retry(key):
        def get_amount(wildcards, attempt):
            amount = get_planned(stage, key)(wildcards) * 2 ** (attempt - 1)
            if not ON_CLUSTER:
                return min(amount, workflow.global_resources[key].value)
            partition = read_from_profile("slurm_partition")(wildcards)
            return min(amount, cluster.read_partition_limits(partition).get(key, amount))

        return get_amount

    def read_from_profile(name):
        return lambda wildcards: PROFILE.get_resources(read_requirements(stage, wildcards))[name]

    def get_gpu_share(index):
        def get_share_mb(wildcards):
            job = read_wiring(Path(get_manifest(stage).format(**wildcards)))
            limit_mb = workflow.global_resources[f"gpu{index}_mem_mb"].value
            uses_gpu = job["gpus"] and job["gpu_index"] in (None, index)
            return min(job["gpu_mem_mb"] or limit_mb, limit_mb) if uses_gpu else 0

        return get_share_mb

    if not ON_CLUSTER:
        gpus = {f"gpu{index}_mem_mb": get_gpu_share(index) for index in range(len(GPU_MEMORY_MB))}
        return {"mem_mb": double_on_retry("mem_mb"), **gpus}
    placement = {
        name: read_from_profile(name)
        for name in PROFILE.get_resources(cluster.JobRequirements(False, 0))
    }
    return {"mem_mb": double_on_retry("mem_mb"), "runtime": double_on_retry("minutes"), **placement}


def list_job_variables(stage, wildcards):
    """The variables that a job gets beside the user's."""
    variables = (
        {"PYTHONPATH": conda_env.IMPORT_DIRECTORY, "PYTHONNOUSERSITE": 1} if USES_CONDA else {}
    )
    if (
        ON_NODE
        and stage in cluster.TIMED_STAGES
        and not PROFILE.is_exclusive(read_requirements(stage, wildcards))
    ):
        # The host's lock would keep the jobs on its other GPUs waiting, with their clocks running.
        variables["GENSWEEP_LOCK"] = f"{get_log(stage).format(**wildcards)}.lock"
    return [f"{name}={value}" for name, value in variables.items()]


def get_command(stage, threads=1):
    """The parameters of RUN. Functions, so that Snakemake reads no pattern into a path."""

    def get_python(wildcards):
        variables = list_job_variables(stage, wildcards)
        return ["env", *variables] * bool(variables) + ["python" if USES_CONDA else sys.executable]

    return {
        "python": get_python,
        "script": lambda wildcards: str(ROOT / "scripts" / f"{stage}.py"),
        "cpu_share": threads / CORES,
    }
