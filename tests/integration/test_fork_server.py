"""Workers that are forked from a server which has imported torch."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from fakes import RUNNER
from gensweep.core.errors import EngineFailure
from gensweep.engines.base import Decoding, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.measure.load_monitor import LoadMonitor
from gensweep.runtime import worker_process
from gensweep.runtime.forking import ForkedProcess
from gensweep.runtime.worker_process import Worker
from gensweep.specs.job import Job
from gensweep.specs.targets import Runner

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

JOB = """
import os, sys
from gensweep.runtime.forking import fork_worker

(requests, _), (_, replies) = os.pipe(), os.pipe()
worker = fork_worker(None, {**os.environ, "OMP_NUM_THREADS": "1"}, [2, requests, replies])
print(worker.pid, worker.monitor.pid, worker.monitor.ppid(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def create_worker(tiny_model, tmp_path):
    source = tiny_model()
    info = parse_model_info(json.loads((source / "config.json").read_bytes()), {})
    artifact = replace(RUNNER.target, source=source, setup=Setup(info, "fp32"))
    job = Job(tmp_path / "log", io.StringIO(), tmp_path, [])
    return lambda threads=1: Worker(Runner(artifact), job, threads)


def run_cell(worker):
    worker.load()
    worker.send_request("begin_cell")
    reply = worker.send_request("generate", prompts=[[5, 6, 7]], decoding=Decoding(8))
    return reply["outputs"], worker.send_request("read_peaks")[0]


def test_a_fork_has_the_outputs_threads_and_memory_of_a_new_process(create_worker, monkeypatch):
    with create_worker(threads=2) as forked, create_worker() as second:
        assert isinstance(forked.process, ForkedProcess)
        assert forked.process.monitor.ppid() == second.process.monitor.ppid()
        outputs, peak_mb = run_cell(forked)
        assert forked.loaded["settings"]["threads"] == 2
        assert forked.loaded["load_s"] > forked.process.import_s > 0
        assert LoadMonitor(None, forked.process_root).list_own_processes() >= {forked.process}
    assert not forked.process.is_running()
    monkeypatch.setattr(worker_process, "fork_worker", lambda *_: None)
    with create_worker(threads=2) as spawned:
        expected_outputs, expected_mb = run_cell(spawned)
    assert outputs == expected_outputs
    assert peak_mb == pytest.approx(expected_mb, rel=0.03)


def test_a_crash_is_named_and_the_next_fork_works(create_worker):
    with create_worker() as worker:
        worker.process.send_signal(signal.SIGABRT)
        with pytest.raises(EngineFailure, match=r"crashed \(SIGABRT\)"):
            worker.load()
    with create_worker() as worker:
        assert run_cell(worker)[0]


def test_a_fork_with_several_threads_notices_that_it_was_stopped(create_worker):
    with create_worker(threads=2) as worker:
        run_cell(worker)
        blocked = Path(f"/proc/{worker.process.pid}/task").glob("*/status")
        masks = [re.search(r"SigBlk:\s*(\w+)", file.read_text())[1] for file in blocked]
    assert len(masks) > 1
    assert all(int(mask, 16) >> (signal.SIGCONT - 1) & 1 for mask in masks)


def test_a_killed_job_leaves_neither_its_worker_nor_its_server():
    variables = {k: v for k, v in os.environ.items() if k != "GENSWEEP_RUN_ID"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", JOB], env=variables, **pipes) as job:
        processes = [psutil.Process(int(pid)) for pid in job.stdout.readline().split()]
        job.kill()
    alive = psutil.wait_procs(processes, timeout=20)[1]
    assert len(processes) == 3
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
