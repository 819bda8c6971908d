"""An engine's GPU memory and energy, and other processes on its GPU, read between calls."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from gensweep.core.gpu import Gpu

MAX_OTHER_PERCENT = 2  # of the time that kernels run
MAX_SAMPLE_PERIOD_S = 1  # NVML's, for utilization by process


@dataclass(frozen=True)
class GpuReading:
    """The counters before a call."""

    epoch_s: float
    energy_j: float | None


def _query(function: Callable[..., Any], *arguments: Any) -> Any:
    """None where the device lacks the counter, as MIG slices and older cards do."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


class GpuMonitor:
    """Create it before the engine's process, so that it knows what was on the GPU already."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu, self.handle = gpu, gpu.handle
        self.earlier_pids = set(self._list_processes())
        self.earlier_bytes = pynvml.nvmlDeviceGetMemoryInfo(self.handle).used
        self.own_pids: set[int] = set()

    def identify_engine(self, engine: psutil.Process) -> None:
        """Find the loaded engine among the GPU's processes.

        In a container NVML may give the host's process ids. Then the engine's are the new ones.
        """
        listed, tree = set(self._list_processes()), {engine.pid}
        with suppress(psutil.Error):
            tree |= {child.pid for child in engine.children(recursive=True)}
        self.own_pids = tree if tree & listed else tree | (listed - self.earlier_pids)

    def read_memory_mb(self) -> float | None:
        """All that the engine holds: its context, its allocator's reserve and its graphs."""
        own = [size for pid, size in self._list_processes().items() if pid in self.own_pids]
        if own and all(own):
            return float(sum(filter(None, own)) / 1e6)
        growth = pynvml.nvmlDeviceGetMemoryInfo(self.handle).used - self.earlier_bytes
        return growth / 1e6 if growth > 0 else None

    def read(self) -> GpuReading:
        """The counters now."""
        millijoules = _query(pynvml.nvmlDeviceGetTotalEnergyConsumption, self.handle)
        return GpuReading(time.time(), None if millijoules is None else millijoules / 1000)

    def compute_power_w(self, before: GpuReading) -> float | None:
        """The whole card's mean power since `before`."""
        after = self.read()
        if before.energy_j is None or after.energy_j is None:
            return None
        return (after.energy_j - before.energy_j) / (after.epoch_s - before.epoch_s)

    def was_shared(self, before: GpuReading) -> bool:
        """Whether another process ran kernels since `before`. Idle ones, like a desktop, may stay.

        A call may be too short to contain a sample, so the last sample period always counts.
        Where the driver does not sample utilization by process, any other compute process counts.
        """
        start_s = min(before.epoch_s, time.time() - MAX_SAMPLE_PERIOD_S)
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self.handle, int(start_s * 1e6))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_NOT_FOUND:  # no process ran kernels
                return False
            return bool(self._list_processes().keys() - self.own_pids)
        return any(
            one.smUtil > MAX_OTHER_PERCENT for one in samples if one.pid not in self.own_pids
        )

    def _list_processes(self) -> dict[int, int | None]:
        processes = _query(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle) or ()
        return {process.pid: process.usedGpuMemory for process in processes}
