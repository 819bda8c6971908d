"""From a SLURM profile to each job's allocation, and to the hardware that keys its timings."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Self

from gensweep.core.errors import UserError
from gensweep.core.machine import read_command_output
from gensweep.specs.job import read_wiring

TIMED_STAGES = ("measure_speed", "confirm_winners")
ALLOCATIONS = ("node", "gpu")
# Any other resource could move a timed job to hardware that its cache key does not name.
ADJUSTABLE = ("mem", "mem_mb", "runtime", "qos", "slurm_account")
# With a count, srun would confine the job to that many of its node's CPUs.
EVERY_CPU = -1
RETRIES = "GENSWEEP_RETRIES"


@dataclass(frozen=True)
class JobRequirements:
    """What decides a job's allocation."""

    timed: bool
    gpus: int
    times_cpu_variants: bool = False  # beside those on its GPU

    @classmethod
    def read(cls, manifest: Path) -> Self:
        """Those of a planned job. `confirm_winners` reruns what its inputs timed."""
        planned, stage = read_wiring(manifest), manifest.parent.name
        surveys = [
            one for one in map(Path, planned["inputs"]) if one.parent.name == TIMED_STAGES[0]
        ]
        on_cpu = any(not read_wiring(one)["gpus"] for one in surveys)
        return cls(stage in TIMED_STAGES, planned["gpus"], on_cpu)


@dataclass(frozen=True)
class Profile:
    """The profile's `default-resources` that decide where a job runs."""

    slurm_cluster: str = ""
    slurm_partition: str = ""
    slurm_extra: str = ""
    constraint: str = ""
    timed_partition: str = ""
    gpu_partition: str = ""
    gpu_constraint: str = ""
    gpu_model: str = ""
    gpu_allocation: str = "node"
    cpus_per_job: str = "4"

    @classmethod
    def read(cls, defaults: Mapping[str, object]) -> Self:
        """The settings among Snakemake's default resources, as they were written."""
        names = [field.name for field in fields(cls)]
        for name in defaults:
            if name not in names and name.startswith(("cluster", "cpus", "gpu", "gres", "timed")):
                raise UserError(
                    f"the profile's default-resources.{name} is not a setting of gensweep, which "
                    f"asks for CPUs and GPUs itself. Use one of: {', '.join(names)}."
                )
        profile = cls(**{key: _strip_quotes(defaults[key]) for key in names if key in defaults})
        if profile.gpu_allocation not in ALLOCATIONS:
            raise UserError(
                f"the profile's default-resources.gpu_allocation = {profile.gpu_allocation!r}. "
                "Use `node` or `gpu`."
            )
        if not profile.cpus_per_job.isdecimal() or profile.cpus < 1:
            raise UserError(
                f"the profile's default-resources.cpus_per_job = {profile.cpus_per_job!r}. "
                "Use a whole number, 1 or more."
            )
        return profile

    @property
    def cpus(self) -> int:
        """The CPUs of a job that shares its node."""
        return int(self.cpus_per_job)

    def is_exclusive(self, work: JobRequirements) -> bool:
        """Whether a job holds a whole node. On a few CPUs, a CPU variant would look slow."""
        may_share = work.gpus and not work.times_cpu_variants and self.gpu_allocation == "gpu"
        return work.timed and not may_share

    def get_resources(self, work: JobRequirements) -> dict[str, str | int | None]:
        """The SLURM executor's resources for a job. None leaves an option out."""
        whole, gpus = self.is_exclusive(work), work.gpus
        timed_partition = self.timed_partition if work.timed else ""
        partition = self.gpu_partition if gpus else timed_partition
        model = self.gpu_model if gpus else ""  # the plugin refuses a hyphen in `gpu_model`
        return {
            "slurm_partition": partition or self.slurm_partition or None,
            "constraint": (self.gpu_constraint if gpus else "") or self.constraint or None,
            "gpu": f"{model}:{gpus}" if "-" in model else gpus or None,
            "gpu_model": model if model and "-" not in model else None,
            "cpus_per_task": EVERY_CPU if whole else self.cpus,
            "slurm_extra": f"{self.slurm_extra} {'--exclusive' * whole}".strip() or None,
        }

    def describe_hardware(self, cluster: str, default_partition: str) -> dict[str, dict[str, str]]:
        """What timed jobs ask for, without and with a GPU: the value of `Request.cluster`."""
        asked = {}
        for kind, work in (
            ("cpu", JobRequirements(timed=True, gpus=0)),
            ("gpu", JobRequirements(timed=True, gpus=1)),
        ):
            asked[kind] = {
                "cluster": self.slurm_cluster or cluster,
                "slurm_partition": default_partition,
                "allocation": "node" if self.is_exclusive(work) else "gpu",
            } | {name: str(value) for name, value in self.get_resources(work).items() if value}
        return asked


def _strip_quotes(value: object) -> str:
    """Snakemake takes a resource for a Python expression, so a name may come in quotes."""
    text = str(value)
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] in "'\"" else text


def check_overrides(overrides: Mapping[str, Mapping[str, object]]) -> None:
    """Refuse `set-resources` that would change a timed job's hardware behind the cache's back."""
    for stage in TIMED_STAGES:
        for name in overrides.get(stage, {}):
            if name not in ADJUSTABLE:
                raise UserError(
                    f"the profile sets {name} for {stage} under set-resources, where cached "
                    "timings would not follow it. Choose hardware under default-resources "
                    "(timed_partition, constraint, gpu_partition, gpu_model, slurm_extra)."
                )


def check_directory(directory: Path) -> None:
    """The executor pastes the directory into a shell command, and jobs would then run elsewhere."""
    if set(str(directory)) & set("'\"$`\\"):
        raise UserError(
            f"SLURM jobs cannot start in {directory}: its path has a quote, `$` or a backslash. "
            "Run from another directory."
        )


def get_cluster_info(required: bool) -> tuple[str, str]:
    """The name of the cluster that sbatch reaches from here, and its default partition."""
    settings = (
        line.split() for line in read_command_output("scontrol", "show", "config").splitlines()
    )
    name = next((words[-1] for words in settings if words[:1] == ["ClusterName"]), "")
    if required and not name:
        raise UserError(
            "the profile asks for SLURM, but `scontrol show config` fails here. "
            "Run this on a login node of the cluster, or without --profile."
        )
    partitions = read_command_output("sinfo", "--noheader", "--format=%P").split() if name else []
    return name, next((one[:-1] for one in partitions if one.endswith("*")), "")


@cache
def read_partition_limits(partition: str | None) -> dict[str, int]:
    """The most `mem_mb` and `minutes` that a job can get. Past them it never starts."""
    limits: dict[str, int] = {}
    for line in read_command_output(
        "sinfo", "--noheader", "--exact", "--format=%P %m %l"
    ).splitlines():
        name, memory_mb, time_limit = line.split()
        if name.rstrip("*") in partition.split(",") if partition else name.endswith("*"):
            for key, value in (("mem_mb", int(memory_mb)), ("minutes", _parse_minutes(time_limit))):
                limits[key] = max(value, limits.get(key, 0))
    return limits


def _parse_minutes(time_limit: str) -> int:
    """sinfo writes [days-][hours:]minutes:seconds, or a word where there is no limit."""
    fields = [int(field) for field in re.findall(r"\d+", time_limit)][-2::-1]
    return sum(n * size for n, size in zip(fields, (1, 60, 1440), strict=False)) or sys.maxsize


def allow_retries(retries: int) -> None:
    """Tell the jobs that this process submits how often they will be retried."""
    os.environ[RETRIES] = str(retries)


def count_retries_left(attempt: int) -> int:
    """On a node: how often the job would run again, with more memory, if it failed."""
    return max(0, int(os.environ.get(RETRIES, 0)) + 1 - attempt)
