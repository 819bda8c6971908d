"""GPU identity, memory, energy and sharing: on a mock NVML, and on any real GPU."""

import os
import subprocess
import sys

import psutil
import pynvml
import pytest

import fakes
from gensweep.analysis.speed import compute_energy_j_per_token
from gensweep.config.sweep import Measure
from gensweep.core import gpu
from gensweep.measure.schedule import Schedule
from gensweep.plan.graph import ResourceRequest
from gensweep.runtime.gpu_monitor import GpuMonitor
from mock_nvml import patch_nvml
from sweeps import Project

BUSY_LOOP = """
import torch
x = torch.ones(4096, 4096, device="cuda")
print(flush=True)
while True:
    (x @ x).sum().item()
"""


@pytest.fixture
def nvml():
    with patch_nvml() as mock:
        yield mock


def test_devices_follow_cudas_order_and_a_slice_is_not_its_card(nvml):
    found = [gpu.find_gpu(device) for device in ("cuda", "cuda:1", "cuda:2", "cuda:3", "cpu")]
    assert [one and (one.uuid, one.name, one.memory_mb) for one in found] == [
        ("GPU-bb", "H100", 80_000),
        ("GPU-aa", "T4", 16_000),
        ("MIG-cc", "H100 MIG 1g.10gb", 10_000),
        None,
        None,
    ]
    assert [one.capability for one in found[:3]] == [(9, 0), (7, 5), (9, 0)]


@pytest.mark.parametrize(
    ("pid", "size"),
    [(os.getpid(), 3 * 10**9), (4_999_999, 3 * 10**9), (os.getpid(), None)],
    ids=["own id", "the host's id", "no size by process"],
)
def test_memory_is_the_engines_alone(nvml, pid, size):
    nvml.processes, nvml.used_bytes = {4_888_888: 10**9}, 10**9
    monitor = GpuMonitor(gpu.find_gpu("cuda"))
    nvml.processes[pid], nvml.used_bytes = size, 4 * 10**9
    monitor.identify_engine(psutil.Process())
    assert monitor.read_memory_mb() == 3000


@pytest.mark.parametrize(
    ("samples", "other_pids", "expected"),
    [
        ([(os.getpid(), 99)], [4_888_888], False),
        ([(os.getpid(), 60), (4_888_888, 40)], [4_888_888], True),
        (pynvml.NVML_ERROR_NOT_SUPPORTED, [4_888_888], True),
        (pynvml.NVML_ERROR_NOT_SUPPORTED, [], False),
    ],
)
def test_only_a_busy_neighbour_disturbs_where_the_driver_tells(nvml, samples, other_pids, expected):
    nvml.processes = dict.fromkeys(other_pids, 10**9)
    monitor = GpuMonitor(gpu.find_gpu("cuda"))
    nvml.processes[os.getpid()], nvml.samples = 10**9, samples
    monitor.identify_engine(psutil.Process())
    assert monitor.was_shared(monitor.read()) == expected


def test_energy_is_power_times_seconds_over_tokens():
    calls = [fakes.make_call(0, 1.0, 10, power_w=300), fakes.make_call(1, 2.0, 40, power_w=100)]
    assert compute_energy_j_per_token(calls) == pytest.approx(10)
    assert compute_energy_j_per_token(calls[:1]) is None  # too short for the counter
    assert compute_energy_j_per_token([fakes.make_call(0, 5.0)]) is None


def test_a_call_that_compiles_is_never_timed():
    seen = set()

    def call(batch):
        is_new = batch not in seen
        seen.add(batch)
        return fakes.make_call(batch, 30.0 if is_new else 1.0, compiled=is_new)

    schedule = Schedule(call)
    schedule.run_survey(9, Measure(warmup=0, repeats=1))
    assert [(one.batch, one.seconds) for one in schedule.timed] == [(n, 1.0) for n in range(9)]


def test_only_untimed_jobs_share_a_card():
    assert ResourceRequest().with_gpu("cpu", 1000) == ResourceRequest()
    timed, shared = ResourceRequest().with_gpu("cuda:1"), ResourceRequest().with_gpu("cuda:1", 1000)
    assert (timed.gpus, timed.gpu_index, timed.gpu_mem_mb) == (1, 1, None)
    assert 1000 < shared.gpu_mem_mb < 5000


@pytest.mark.cuda
@pytest.mark.slow
def test_a_sweep_reports_gpu_figures_and_memory_costs_only_its_cell(tmp_path, tiny_model):
    project = Project(tmp_path)
    variant = {"engine": "torch", "precision": "bf16", "device": "cuda:0"}
    project.write(
        models={"m": tiny_model(max_position_embeddings=2**18)},
        variants={"static": variant | {"options": {"decode": "static"}}},
        workloads={
            "small": {"prompt_tokens": 16, "new_tokens": 128},
            "huge": {"prompt_tokens": 2**17, "new_tokens": 2, "batch_size": 16},
        },
        measure={"max_other_load": 1000, "max_seconds": 4},
    )
    project.run(status=1)
    small, huge = project.read_rows()
    assert (small["status"], small["gpu"]) == ("ok", gpu.find_gpu("cuda").name)
    assert 200 < float(small["peak_vram_mb"]) < 3000  # nearly all of it the context
    assert 10 < float(small["energy_j_per_token"]) * float(small["tokens_per_s"]) < 1500  # watts
    assert 0 < float(small["bandwidth_share"]) < 1
    assert huge["status"] == "failed"
    assert "the GPU ran out of memory: this needs at least" in huge["reason"]


@pytest.mark.cuda
@pytest.mark.slow
def test_another_process_on_the_gpu_disturbs_a_timing(tmp_path, tiny_model):
    project = Project(tmp_path)
    project.write(
        models={"m": tiny_model()},
        variants={"eager": {"engine": "torch", "device": "cuda"}},
        workloads={"grid": {"prompt_tokens": 16, "new_tokens": 64}},
        measure={"max_other_load": 1000, "repeats": 2},  # so that CPU load is not the cause
    )
    with subprocess.Popen([sys.executable, "-c", BUSY_LOOP], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            project.run()
        finally:
            neighbour.kill()
    assert project.read_rows()[0]["disturbed"] == "true"
    assert "retaken" in {row["phase"] for row in project.read_rows(file="samples.csv")}
