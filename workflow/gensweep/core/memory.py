"""The process tree's resident memory, from the kernel's high-water marks and not by polling."""

import ctypes
import gc
import os
import re
from contextlib import suppress
from pathlib import Path


def _read_mb(pid: int, file: str, name: str) -> float | None:
    with suppress(OSError):
        if found := re.search(rf"(?m)^{name}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text()):
            return int(found[1]) * 1024 / 1e6
    return None


def list_descendants(root_pid: int | None = None) -> list[int]:
    """The process ids below `root_pid`, which defaults to this process."""
    parents = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            parents[int(file.parent.name)] = int(file.read_bytes().rpartition(b")")[2].split()[1])
    tree = [root_pid or os.getpid()]
    for ancestor in tree:
        tree += [pid for pid, parent in parents.items() if parent == ancestor]
    return tree[1:]


def release_heap() -> float | None:
    """Hand freed memory back to the system, and return what is still held, mapped files aside."""
    gc.collect()
    with suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)
    return _read_mb(os.getpid(), "status", "RssAnon")


def reset_peak(root_pid: int | None = None) -> bool:
    """Start a new peak. False where the system cannot."""
    try:
        Path(f"/proc/{root_pid or os.getpid()}/clear_refs").write_text("5")
    except OSError:
        return False
    for pid in list_descendants(root_pid):
        with suppress(OSError):
            Path(f"/proc/{pid}/clear_refs").write_text("5")
    return True


def read_peak_mb(root_pid: int | None = None) -> float | None:
    """The sum of the peaks since `reset_peak` of a process and its living descendants.

    `root_pid` defaults to this process. Pages that a descendant shares, as after a fork, count
    only by its proportion of them.
    """
    total = _read_mb(root_pid or os.getpid(), "status", "VmHWM")
    for pid in list_descendants(root_pid):
        peak, resident = (_read_mb(pid, "status", name) or 0 for name in ("VmHWM", "VmRSS"))
        proportional = _read_mb(pid, "smaps_rollup", "Pss") or resident
        total = total and total + peak - resident + proportional
    return total
