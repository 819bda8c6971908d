"""Prints the visible GPU's memory bandwidth in MB/s. A process of its own leaves no context."""

import time

import torch

MAX_BYTES = 2**32  # far past any GPU's cache
REPEATS = 10


def measure_copy_mb_per_s() -> float:
    """The best rate of a copy within the device, counting bytes read and bytes written."""
    size = min(MAX_BYTES, torch.cuda.mem_get_info()[0] // 4) // 4
    source, target = (torch.ones(size, device="cuda") for _ in range(2))
    seconds = []
    for _ in range(REPEATS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return float(2 * source.nbytes / 1e6 / min(seconds))


if __name__ == "__main__":
    print(measure_copy_mb_per_s())
