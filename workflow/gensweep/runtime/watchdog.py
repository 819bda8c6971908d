"""Telling a hung process from a slow one, where no time limit suits every model."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

IDLE_TIMEOUT_S = 300
BUSY_FACTOR = 3  # a process that uses the CPU, and does nothing else, gets this much longer
MIN_CPU_SHARE = 0.02  # idle thread pools stay below this


class Watchdog:
    """Progress is a change in a process tree's members, memory, I/O or log."""

    def __init__(self, process: psutil.Process, log: Path, timeout_s: float) -> None:
        self.process, self.log, self.timeout_s = process, log, timeout_s
        self.state: object = None
        self.changed_s, self.cpu_at_change_s = time.monotonic(), 0.0

    def get_stall_s(self) -> float | None:
        """How long it has made no progress, once that is too long."""
        state: list[object] = [self.log.stat().st_size]
        cpu_s = 0.0
        with suppress(psutil.Error):
            for one in [self.process, *self.process.children(recursive=True)]:
                io = one.io_counters() if hasattr(one, "io_counters") else None  # not on macOS
                state += [one.pid, one.memory_info().rss, io]
                cpu_s += sum(one.cpu_times()[:2])
        now = time.monotonic()
        if state != self.state:
            self.state, self.changed_s, self.cpu_at_change_s = state, now, cpu_s
        stall_s = now - self.changed_s
        is_busy = cpu_s - self.cpu_at_change_s > MIN_CPU_SHARE * stall_s
        limit_s = max(self.timeout_s, BUSY_FACTOR * IDLE_TIMEOUT_S) if is_busy else self.timeout_s
        return stall_s if stall_s > limit_s else None
