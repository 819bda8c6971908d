"""A whole sweep on two mock GPUs: a compiled stand-in for the CUDA driver, and a mock pynvml."""

import itertools
import subprocess

import pytest

from toy_sweeps import ToyProject, make_grid, make_toy_variant

pytestmark = pytest.mark.slow

DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int index) { memset(uuid, 0x11 * (index + 1), 16); return 0; }
"""
NVML = """
import time
from types import SimpleNamespace
import psutil

class NVMLError(Exception): ...

def nvmlInit(): ...
def nvmlSystemGetDriverVersion(): return "580"
def nvmlDeviceGetHandleByUUID(uuid): return uuid
def nvmlDeviceGetName(uuid): return "Large" if uuid.startswith("GPU-1") else "Small"
def nvmlDeviceGetMemoryInfo(uuid): return SimpleNamespace(total=3 * 10**9, used=0)
def nvmlDeviceGetTotalEnergyConsumption(uuid): return time.time() * 200_000
def nvmlDeviceGetProcessUtilization(uuid, since): return []
def nvmlDeviceGetComputeRunningProcesses(uuid):
    children = psutil.Process().children()
    return [SimpleNamespace(pid=child.pid, usedGpuMemory=700_000_000) for child in children]
"""
ENGINE = """
import os, time
from toy_engine import Toy, log_event

class OnGpu(Toy):
    @classmethod
    def export(cls, source, target, setup):
        start = time.time()
        time.sleep(2)
        log_event(at="exported", start=start)
        super().export(source, target, setup)

    def generate(self, prompts, decoding, mark):
        if len(prompts[0]) == 16:
            raise RuntimeError("CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0 has ...")
        return super().generate(prompts, decoding, mark)

    def load(self, path, setup):
        super().load(path, setup)
        self.device = setup.device

    def settings(self):
        return {"device": self.device, "visible": os.environ["CUDA_VISIBLE_DEVICES"]}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_model):
    project = ToyProject(tmp_path_factory.mktemp("gpus"), tiny_model())
    mocks = project.directory / "mocks"
    mocks.mkdir()
    (mocks / "pynvml.py").write_text(NVML)
    compiler = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", mocks / "libcuda.so.1"]
    subprocess.run(compiler, input=DRIVER, text=True, check=True)
    (project.directory / "on_gpu.py").write_text(ENGINE)
    import_path = f"{mocks}:{project.environment.get('PYTHONPATH', '')}".rstrip(":")
    project.environment |= {"LD_LIBRARY_PATH": str(mocks), "PYTHONPATH": import_path}
    project.write(
        variants={"v": make_toy_variant(["a", "b"], engine="on_gpu.py:OnGpu", device="cuda:1")},
        workloads=make_grid(8, 16),
        measure={"max_other_load": 1000, "max_seconds": 3},
    )
    project.stderr = project.run("--cores", "4", status=1).stderr
    return project


def test_the_engine_sees_only_the_gpu_that_its_variant_names(project):
    settings = project.read_document()["details"][0]["settings"]
    assert settings == {"device": "cuda", "visible": "GPU-22222222-2222-2222-2222-222222222222"}
    assert project.read_statuses()["a", 8]["gpu"] == "Small"


def test_device_memory_and_energy_lead_the_summary(project):
    cell = project.read_statuses()["a", 8]
    assert cell["peak_vram_mb"] == 700
    assert cell["energy_j_per_token"] * cell["tokens_per_s"] == pytest.approx(200, rel=0.05)
    assert "GPU MB" in project.stderr and "700 MB of GPU memory" in project.stderr
    assert "Joules per token" in project.report()


def test_exports_that_do_not_fit_together_take_turns(project):
    spans = sorted((e["start"], e["time"]) for e in project.read_events() if e["at"] == "exported")
    assert len(spans) == 2
    assert all(first[1] < second[0] for first, second in itertools.pairwise(spans))


def test_running_out_of_device_memory_says_how_much_was_needed(project):
    reason = project.read_statuses()["a", 16]["reason"]
    assert "needs at least 4,995 MB, and the Small has 3,000" in reason
    assert project.read_statuses()["b", 8]["status"] == "ok"
