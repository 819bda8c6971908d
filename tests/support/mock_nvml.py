"""A mock NVML with several cards."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pynvml
import pytest

from gensweep.core import gpu

CARDS = {  # name, memory in GB, compute capability
    "GPU-aa": ("T4", 16, (7, 5)),
    "GPU-bb": ("H100", 80, (9, 0)),
    "MIG-cc": ("H100 MIG 1g.10gb", 10, None),
    "GPU-dd": ("A100", 40, (8, 0)),
}


class MockNvml:
    """The state that the patched pynvml functions report."""

    def __init__(self):
        self.processes, self.used_bytes, self.samples = {}, 0, []
        self.sample_age_s = 0.2  # longer than a short call

    def get_handle(self, uuid):
        if uuid not in CARDS:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid

    def get_memory(self, handle):
        return SimpleNamespace(total=CARDS[handle][1] * 10**9, used=self.used_bytes)

    def list_processes(self, _):
        return [SimpleNamespace(pid=pid, usedGpuMemory=n) for pid, n in self.processes.items()]

    def get_utilization(self, _, since_us):
        if isinstance(self.samples, int):
            raise pynvml.NVMLError(self.samples)
        if since_us > (time.time() - self.sample_age_s) * 1e6:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return [SimpleNamespace(pid=pid, smUtil=percent) for pid, percent in self.samples]


@contextmanager
def patch_nvml(cuda_order=("bb", "aa", "cc")):
    mock = MockNvml()
    functions = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580",
        "nvmlDeviceGetName": lambda handle: CARDS[handle][0],
        "nvmlDeviceGetCudaComputeCapability": lambda handle: CARDS[handle][2],
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": {"MIG-cc": "GPU-bb"}.get,
        "nvmlDeviceGetHandleByUUID": mock.get_handle,
        "nvmlDeviceGetMemoryInfo": mock.get_memory,
        "nvmlDeviceGetComputeRunningProcesses": mock.list_processes,
        "nvmlDeviceGetProcessUtilization": mock.get_utilization,
        "nvmlDeviceGetTotalEnergyConsumption": lambda _: 0,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, name, function)
        monkeypatch.setattr(gpu, "_list_cuda_uuids", lambda: cuda_order)
        gpu.list_gpus.cache_clear()
        try:
            yield mock
        finally:
            gpu.list_gpus.cache_clear()
