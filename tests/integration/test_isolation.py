"""A cell's figures are its own: not the harness's, an earlier cell's or another program's."""

import os
import shutil
import subprocess
import sys

import pytest

from locations import SUPPORT
from toy_sweeps import ToyProject, make_grid, make_toy_variant

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, tiny_model):
    return ToyProject(tmp_path, tiny_model())


def test_peak_memory_is_the_cells_own_and_the_harness_sleeps_during_a_call(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    shutil.rmtree(project.cache / "measure_bandwidth", ignore_errors=True)  # the job will take 1 GB
    long_output = {"prompt_tokens": 8, "new_tokens": 40}  # runs after the cell with 32 + 4 tokens
    project.write(
        variants={"v": make_toy_variant(["a", "b"])},
        workloads={**make_grid(16, 32), "w": long_output},
    )
    project.set_faults(
        {"precision": "a", "prompt": 16, "do": "allocate_briefly"},
        {"precision": "b", "prompt": 16, "do": "allocate_permanently"},
        {"precision": "b", "prompt": 32, "do": "allocate_permanently"},
        {"precision": "a", "prompt": 8, "do": "watch_supervisors"},
    )
    ran = project.run()
    peaks = {key: cell["peak_rss_mb"] for key, cell in project.read_statuses().items()}
    large = {("a", 16), ("b", 16), ("b", 32)}
    assert all(200 < peaks[key] < 300 for key in large), peaks
    assert all(5 < peaks[key] < 100 for key in peaks.keys() - large), peaks
    assert (
        len(
            {
                e["pid"]
                for e in ran.filter_events("generate")
                if e["precision"] == "a" and e["prompt"] > 3
            }
        )
        == 1
    )

    watched = ran.filter_events("watched")
    assert min(event["wakings"] for event in watched) == 0
    assert min(event["cpu_s"] for event in watched) <= 0.02


def test_a_disturbed_cell_is_marked_and_measured_again(project):
    project.write(measure={"warmup": 0, "repeats": 1})
    project.set_faults({"prompt": 8, "do": "sleep_briefly"})
    spinners = min(4, len(os.sched_getaffinity(0)))
    busy = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(spinners)]
    try:
        ran = project.run()
    finally:
        for process in busy:
            process.kill()
            process.wait()
    assert project.read_rows()[0]["disturbed"] == "true" and "disturbed by other load" in ran.stderr

    ran = project.run()
    assert (ran.timed, ran.exported) == ({("a", 8)}, [])
    assert "/2@" in project.read_document()["details"][0]["measurement"]


@pytest.fixture(scope="module")
def judged(tmp_path_factory, tiny_model):
    """A sweep of plug-ins that have only `load` and `generate`, with the gate on."""
    project = ToyProject(tmp_path_factory.mktemp("judged"), tiny_model())
    shutil.copy(SUPPORT / "toy_llama.py", project.directory)
    names = ("Llama", "AttendsToPadding", "ShowsItsLogits", "Forgetful")
    project.write(
        datasets={"d": {"prompts": ["Once upon a time there was a very long prompt", "def"]}},
        variants={name: make_toy_variant("fp32", engine=f"toy_llama.py:{name}") for name in names},
        workloads={"w": {"dataset": "d", "max_new_tokens": 8, "batch_size": [1, 2]}},
        quality={"max_positions": 128, "min_top1": 0.9},
    )
    project.run()
    return project, {(row["variant"], int(row["batch_size"])): row for row in project.read_rows()}


def test_load_and_generate_are_enough_for_timing_quality_and_the_report(judged):
    project, rows = judged
    for batch_size in (1, 2):
        row = rows["Llama", batch_size]
        assert float(row["tokens_per_s"]) > 0 and float(row["peak_rss_mb"]) > 0
        assert (row["top1_agreement"], row["quality_gate"]) == ("1", "pass")
        assert (row["ttft_ms"], row["kl"]) == ("", "")
    assert rows["Forgetful", 1]["quality_gate"] == "fail"
    assert "AttendsToPadding" in project.report()


def test_corrupt_batches_do_not_pass_the_gate(judged):
    _, rows = judged
    for name in ("ShowsItsLogits", "AttendsToPadding"):
        assert rows[name, 1]["quality_gate"] == "pass"
        assert rows[name, 2]["quality_gate"] in ("fail", "unclear")
        assert float(rows[name, 2]["top1_agreement"]) < 0.9
        assert rows[name, 2]["recommended"] == "false"
