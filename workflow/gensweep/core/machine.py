"""The hardware that this process runs on, and the lock that gives a timed job all of it."""

import fcntl
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from gensweep.core.cgroups import list_cpu_limits, list_memory_limits
from gensweep.core.gpu import find_gpu, list_gpus


@dataclass(frozen=True)
class Machine:
    """What decides a timing, beside the software."""

    processor: str
    cores: int  # physical ones that this process may use
    gpus: tuple[str, ...]
    driver: str | None

    @property
    def hardware(self) -> str:
        """One line for the results."""
        cores = f"{self.cores} core{'s' * (self.cores > 1)}"
        return ", ".join([self.processor, cores, *sorted(set(self.gpus))])


def list_usable_cpus() -> list[int]:
    """The logical CPUs that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(psutil.cpu_count() or 1))


def count_physical_cores() -> int:
    """Physical cores within this process's affinity, its container's quota and its SLURM task."""
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({Path(topology.format(cpu)).read_text() for cpu in list_usable_cpus()})
    except OSError:
        cores = min(psutil.cpu_count(logical=False) or 1, len(list_usable_cpus()))
    # Not every cluster confines a task to the CPUs that it asked for.
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)), *list_cpu_limits())


def read_command_output(*command: str) -> str:
    """What a command prints, or nothing if it is absent or fails."""
    if not shutil.which(command[0]):
        return ""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else ""


def _get_processor_name() -> str:
    if platform.system() != "Linux":
        return read_command_output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    info = dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))
    if "model name" in info and "cpu family" in info:  # clouds give many generations one name
        return f"{info['model name'].strip()} (family {info['cpu family']}, model {info['model']})"
    return (
        f"{platform.machine()} {info.get('CPU implementer', '')} {info.get('CPU part', '')}".strip()
    )


@cache
def get_machine() -> Machine:
    """The hardware here."""
    gpus = list_gpus()
    names, driver = tuple(gpu.name for gpu in gpus), gpus[0].driver if gpus else None
    return Machine(_get_processor_name(), count_physical_cores(), names, driver)


def has_device(device: str) -> bool:
    """Whether this machine has `device`, found without importing an engine."""
    if device.startswith("cuda"):
        return find_gpu(device) is not None
    return device == "cpu" or (platform.system(), platform.machine()) == ("Darwin", "arm64")


def get_memory_mb() -> int:
    """The machine's memory, within its container's limit."""
    return int(min([psutil.virtual_memory().total, *list_memory_limits()])) // 10**6


@contextmanager
def lock_machine(exclusive: bool, on_wait: Callable[[], None]) -> Iterator[int]:
    """Hold the host: alone for a timed job, or along with other untimed jobs.

    A child that inherits the yielded descriptor keeps the lock if its parent is killed.
    """
    # Not TMPDIR: that differs between users and between cluster jobs on one host.
    path = Path(os.environ.get("GENSWEEP_LOCK", "/tmp/gensweep-machine.lock"))
    if not path.exists():
        with suppress(PermissionError):  # another user's job has just made it
            path.touch()
            path.chmod(0o666)
    mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
    with path.open() as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(file, mode)
        yield file.fileno()
