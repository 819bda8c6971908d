"""The visible NVIDIA GPUs. The CUDA driver orders them, and NVML describes them."""

import ctypes
import uuid
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    """A whole card, or one MIG slice."""

    uuid: str  # as CUDA_VISIBLE_DEVICES takes it
    name: str  # a slice's includes its profile, such as "MIG 1g.10gb"
    memory_mb: int
    driver: str

    @property
    def handle(self) -> Any:
        """NVML's handle."""
        return pynvml.nvmlDeviceGetHandleByUUID(self.uuid)

    @property
    def capability(self) -> tuple[int, int]:
        """The CUDA compute capability. NVML gives a slice's through its card."""
        handle = self.handle
        if self.uuid.startswith("MIG-"):
            handle = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        return major, minor


def _list_cuda_uuids() -> list[str]:
    """Only the driver knows what `cuda:N` means: it applies CUDA_VISIBLE_DEVICES, in an order
    that is fastest first by default, and not NVML's. This creates no context."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, identifier = ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    uuids = []
    for index in range(count.value):
        driver.cuDeviceGetUuid_v2(identifier, index)
        uuids.append(str(uuid.UUID(bytes=identifier.raw)))
    return uuids


def _describe_gpu(bare_uuid: str) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(full_uuid := f"GPU-{bare_uuid}")
    except pynvml.NVMLError:
        handle = pynvml.nvmlDeviceGetHandleByUUID(full_uuid := f"MIG-{bare_uuid}")
    memory_mb = pynvml.nvmlDeviceGetMemoryInfo(handle).total // 10**6
    name, driver = pynvml.nvmlDeviceGetName(handle), pynvml.nvmlSystemGetDriverVersion()
    return Gpu(full_uuid, name, memory_mb, driver)


@cache
def list_gpus() -> tuple[Gpu, ...]:
    """The GPUs in the order of `cuda:0`, `cuda:1` and so on."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return ()
    return tuple(map(_describe_gpu, _list_cuda_uuids()))


def get_gpu_index(device: str) -> int | None:
    """The N of `cuda:N`; None for any other kind of device."""
    kind, _, index = device.partition(":")
    return int(index or 0) if kind == "cuda" else None


def find_gpu(device: str) -> Gpu | None:
    """The GPU that `device` names, if it names one that is present."""
    index = get_gpu_index(device)
    return list_gpus()[index] if index is not None and index < len(list_gpus()) else None
