"""A device's memory bandwidth, which bounds how fast weights can be read while decoding."""

import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from gensweep.core.errors import EngineFailure
from gensweep.core.gpu import Gpu, find_gpu
from gensweep.core.machine import get_machine
from gensweep.runtime.interpreter import build_module_command
from gensweep.store.cache import build_entry, get_entry_path, read_record

TOTAL_BYTES = 2**30  # well past any processor's cache
REPEATS = 8


def _read_mb_per_s(_: Path) -> float:
    cores = get_machine().cores

    def allocate_block(
        _: int,
    ) -> np.ndarray:  # filled by its own thread, so on that thread's memory node
        return np.ones((TOTAL_BYTES // cores // 4 // 1024, 1024), np.float32)

    vector = np.ones(1024, np.float32)
    with ThreadPoolExecutor(cores) as pool:
        blocks = list(pool.map(allocate_block, range(cores)))
        seconds = []
        for _repeat in range(REPEATS):
            start = time.perf_counter()
            list(pool.map(lambda matrix: matrix @ vector, blocks))
            seconds.append(time.perf_counter() - start)
    return sum(matrix.nbytes for matrix in blocks) / 1e6 / min(seconds)


def _measure_gpu_mb_per_s(gpu: Gpu, _: Path) -> float:
    command = build_module_command(None, "gensweep.measure.gpu_bandwidth")
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.uuid}
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        raise EngineFailure("the installed torch cannot use this GPU")
    return float(done.stdout.split()[-1])


def measure_bandwidth_mb_per_s(cache_dir: Path, device: str) -> float | None:
    """The best rate at which `device` moves memory, measured once. None if it cannot be."""
    if gpu := find_gpu(device):
        entry = get_entry_path(cache_dir, "measure_bandwidth", "copy", gpu.name, gpu.driver)
        outcome = build_entry(entry, partial(_measure_gpu_mb_per_s, gpu), retry=False)
    elif device == "cpu":
        entry = get_entry_path(cache_dir, "measure_bandwidth", "read", get_machine())
        outcome = build_entry(entry, _read_mb_per_s)
    else:
        return None
    return read_record(entry, float) if outcome.status == "ok" else None
