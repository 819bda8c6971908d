"""The CPU and memory limits of this process's control groups, version 1 or 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _list_directories(controller: str) -> Iterator[Path]:
    """A limit may be set on the process's own group or on any ancestor."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (MOUNT / controllers / one for one in (group, *group.parents))


def _read_limits(controller: str, *alternatives: tuple[str, ...]) -> Iterator[list[int]]:
    for directory in _list_directories(controller):
        for names in alternatives:
            with suppress(OSError, ValueError):  # the other version's file, or "max"
                values = [int(v) for name in names for v in (directory / name).read_text().split()]
                if values[0] > 0:
                    yield values


def list_cpu_limits() -> list[int]:
    """Each quota, in whole CPUs."""
    limits = _read_limits("cpu", ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return [max(1, quota // period) for quota, period in limits]


def list_memory_limits() -> list[int]:
    """Each limit, in bytes."""
    return [size for (size,) in _read_limits("memory", ("memory.max",), ("memory.limit_in_bytes",))]
