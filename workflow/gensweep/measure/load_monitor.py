"""Other load on our CPUs and our GPU, from counters read before and after a call."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from gensweep.core.machine import list_usable_cpus
from gensweep.core.records import Call
from gensweep.runtime.gpu_monitor import GpuMonitor

TICK_S = 0.01  # the counters' resolution


@dataclass(frozen=True)
class LoadReading:
    """The wall clock, and CPU seconds that were neither idle nor ours, from arbitrary origins."""

    wall_s: float
    others_s: float


class LoadMonitor:
    """Watches the CPUs that the engine may use. Time stolen by a hypervisor counts as load."""

    def __init__(self, max_other_load: float | None, engine: psutil.Process | None = None) -> None:
        self.engine = engine
        self.cpus = list_usable_cpus()
        # Below one core, so that a single busy process always counts.
        self.allowed = max_other_load or min(0.75, 0.06 * len(self.cpus))
        self.rounding_s = 2 * TICK_S * math.sqrt(len(self.cpus) + 2)

    def list_own_processes(self) -> set[psutil.Process]:
        """The job's descendants, and those of an engine that was forked from a server."""
        processes = set(psutil.Process().children(recursive=True))
        if self.engine and self.engine not in processes:
            processes |= {self.engine, *self.engine.children(recursive=True)}
        return processes

    def read(self) -> LoadReading:
        """The counters now. Idle time is exact, where busy time is sampled at each tick."""
        ours = time.process_time() + sum(os.times()[2:4])
        with suppress(psutil.Error):
            for process in self.list_own_processes():
                ours += sum(process.cpu_times()[:4])
        every = psutil.cpu_times(percpu=True)
        times = [every[cpu] for cpu in self.cpus] if max(self.cpus) < len(every) else every
        idle = sum(cpu.idle + getattr(cpu, "iowait", 0) for cpu in times)
        now = time.perf_counter()
        return LoadReading(now, len(times) * now - idle - ours)

    def measure_load_since(self, before: LoadReading) -> tuple[float, bool]:
        """The cores that others used since `before`, and whether that was too many."""
        after = self.read()
        # Rounding can make this negative. Left so, it cancels out over many short calls.
        wall_s, others_s = after.wall_s - before.wall_s, after.others_s - before.others_s
        return others_s / wall_s, others_s > self.allowed * wall_s + self.rounding_s


class CallMonitor:
    """Notes in each call what else ran, and what the GPU used."""

    def __init__(
        self,
        gpu: GpuMonitor | None,
        max_other_load: float | None,
        engine: psutil.Process | None = None,
    ) -> None:
        self.cpu, self.gpu = LoadMonitor(max_other_load, engine), gpu
        self.peak_vram_mb = 0.0  # the most after any call

    @contextmanager
    def watch_call(self, call: Call) -> Iterator[None]:
        """Fill in `call` for the time that the block takes."""
        before, gpu_before = self.cpu.read(), self.gpu and self.gpu.read()
        yield
        if self.gpu and gpu_before:
            call.power_w = self.gpu.compute_power_w(gpu_before)
        call.other_load, call.disturbed = self.cpu.measure_load_since(before)
        if self.gpu and gpu_before:
            call.disturbed |= self.gpu.was_shared(gpu_before)
            self.peak_vram_mb = max(self.peak_vram_mb, self.gpu.read_memory_mb() or 0)

    def is_disturbed(self, timed: list[Call]) -> bool:
        """Whether any call was disturbed, or calls too short to judge alone were so together."""
        seconds = sum(call.seconds for call in timed)
        others_s = sum(call.other_load * call.seconds for call in timed)
        limit_s = self.cpu.allowed * seconds + self.cpu.rounding_s * len(timed) ** 0.5
        return any(call.disturbed for call in timed) or others_s > limit_s
