"""Faults fail only the cells that they touch, never yield a number, and are retried."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gensweep.core.errors import UserError
from gensweep.core.paths import PIPELINE
from gensweep.store.cache import build_entry, read_entry
from sweeps import FAST
from toy_sweeps import ToyProject, is_running, make_grid, make_toy_variant, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, tiny_model):
    return ToyProject(tmp_path, tiny_model())


def test_each_fault_fails_its_cells_alone_and_only_they_are_retried(project):
    causes = {
        ("a", 9): "crashed (SIGSEGV)",
        ("a", 10): "lack of memory",
        ("a", 11): "hung",
        ("a", 12): "RuntimeError: the toy broke",
        ("a", 13): "ran out of memory",
    }
    lengths = range(8, 15)
    causes |= {("b", n): "the toy broke" for n in lengths} | {("c", n): "hung" for n in lengths}
    faults = ("raise_segfault", "kill_self", "sleep_forever", "raise_error", "exhaust_memory")
    project.set_faults(
        {"precision": "a", "prompt": 9, "do": "start_children"},
        *({"precision": "a", "prompt": n, "do": do} for n, do in enumerate(faults, 9)),
        {"precision": "b", "at": "load", "do": "raise_error"},
        {"precision": "c", "at": "generate", "do": "sleep_forever"},
    )
    measure = {**FAST, "call_timeout": 3}
    project.write(
        variants={"v": make_toy_variant(["a", "b", "c"])},
        workloads=make_grid(*lengths),
        measure=measure,
    )

    ran = project.run(status=1)
    cells = project.read_statuses()
    assert {key for key, cell in cells.items() if cell["status"] == "ok"} == {("a", 8), ("a", 14)}
    for key, cause in causes.items():
        assert (cells[key]["status"], cells[key]["tokens_per_s"]) == ("failed", None)
        assert cause in cells[key]["reason"]
        assert Path(cells[key]["reason"].rpartition("See ")[2]).is_file()
    assert ran.stderr.splitlines()[-1].startswith("error: 19 of 21 cells failed")
    assert "SIGSEGV" in project.report()
    children = [event["child"] for event in ran.filter_events("child")]
    assert len(children) == 2 and not any(map(is_running, children))

    project.set_faults()
    ran = project.run()
    assert (ran.exported, ran.timed) == (["b", "c"], set(causes))
    assert {row["status"] for row in project.read_rows()} == {"ok"}


def test_lack_of_memory_fails_the_job_until_its_last_attempt(project):
    project.write()
    project.set_faults({"at": "export", "do": "kill_self"})
    project.run("--until", "encode_prompts")
    (spec,) = project.directory.glob("results/.jobs/*/export_artifact/*.spec")
    entry, manifest = Path(json.loads(spec.read_bytes())["entry"]), spec.with_suffix(".done")

    def run_attempt(retries_left):
        script = PIPELINE / "scripts/export_artifact.py"
        command = [sys.executable, script, manifest, "log", "1", str(retries_left)]
        return subprocess.run(command, cwd=project.directory, env=project.environment).returncode

    assert run_attempt(1) == 1 and read_entry(entry) is None and not manifest.exists()
    assert (
        run_attempt(0) == 0 and "lack of memory" in read_entry(entry).reason and manifest.exists()
    )


def test_damaged_entries_are_redone_and_never_yield_a_number(project):
    project.write(workloads=make_grid(8, 9, 10))
    project.run()
    outputs = project.read_outputs()
    records = {
        key[1]: project.cache
        / "measure_speed"
        / detail["measurement"].split("@")[0]
        / "record.json"
        for key, detail in zip(
            project.read_statuses(), project.read_document()["details"], strict=True
        )
    }
    (weights,) = project.cache.glob("export_artifact/*/artifact/weights")
    size = weights.stat().st_size
    os.truncate(weights, size // 2)
    os.truncate(records[8], 100)
    records[9].write_bytes(bytes(records[9].stat().st_size))  # as after a power cut

    ran = project.run()
    assert (ran.exported, ran.timed, weights.stat().st_size) == (["a"], {("a", 8), ("a", 9)}, size)
    assert project.read_outputs() == outputs


@pytest.mark.parametrize("largest_file", [30_000, 400_000], ids=["planning", "exporting"])
def test_a_full_disk_says_what_to_do(project, largest_file):
    project.write(workloads=make_grid(*range(8, 60 if largest_file == 30_000 else 9)))
    done = subprocess.run(
        [sys.executable, "-m", "gensweep", "run", "sweep.yaml"],
        cwd=project.directory,
        env=project.environment,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file)),
    )
    assert done.returncode and "Free some space" in done.stderr
    assert not list(project.cache.glob("export_artifact/*/artifact"))
    if largest_file > 30_000:
        assert [(row["status"], row["tokens_per_s"]) for row in project.read_rows()] == [
            ("failed", "")
        ]
        assert project.run().timed == {("a", 8)}


def test_an_entry_that_runs_out_of_room_leaves_nothing(tmp_path):
    def fill(directory):
        (directory / "half").write_text("written")
        Path("/dev/full").write_text("no room")

    with pytest.raises(UserError, match=r"No space left.*gensweep clean"):
        build_entry(tmp_path / "entry", fill)
    assert not list(tmp_path.glob("*/"))


def test_sweeps_started_at_once_share_work_and_never_time_together(project):
    project.write("one", variants={"v": make_toy_variant(["a", "b"])}, workloads=make_grid(8, 9))
    project.write("two", variants={"v": make_toy_variant(["b", "c"])}, workloads=make_grid(9, 10))
    project.set_faults({"at": "generate", "prompt": 9, "do": "sleep_briefly"})
    runs = [project.start(name) for name in ("one", "two", "one")]
    assert [run.wait() for run in runs] == [0, 0, 0]

    events = project.read_events()
    assert sorted(e["precision"] for e in events if e["at"] == "export") == ["a", "b", "c"]
    for timer in {event["pid"] for event in events if event.get("prompt", 0) >= 8}:
        own = [index for index, event in enumerate(events) if event["pid"] == timer]
        assert own == list(range(own[0], own[-1] + 1))
    assert (
        project.read_statuses("one")["b", 9]["tokens_per_s"]
        == project.read_statuses("two")["b", 9]["tokens_per_s"]
    )
    assert len(list(project.cache.glob("measure_speed/*/*/entry.json"))) == 7
    assert all(read_entry(project.cache / entry).reusable for entry in project.list_entries())


def test_odd_characters_are_harmless_and_the_token_reaches_no_file(tmp_path, tiny_model):
    odd = "a b 'c\" $(touch hit) `touch hit` {x} {é} 模 [1]*"
    project = ToyProject(tmp_path / odd, tiny_model())
    token = project.environment["HF_TOKEN"] = "hf_" + "madeUp" * 6
    project.set_faults({"at": "load", "do": "print_environment"})
    (project.directory / "model").rename(project.directory / f"model {odd}")
    shutil.copy(project.directory / "toy_engine.py", project.directory / f"{odd}.py")
    (project.directory / f"{odd}.jsonl").write_text('{"prompt": "Once"}\n')
    project.write(
        odd,
        cache_dir=f"cache {odd}",
        models={odd: f"model {odd}"},
        datasets={odd: {"path": f"{odd}.jsonl"}},
        variants={f"../{odd}": make_toy_variant(engine=f"{odd}.py:Toy")},
        workloads={odd: {"dataset": odd, "max_new_tokens": 4}},
    )
    stderr = project.run(name=odd).stderr
    (row,) = project.read_rows(odd)
    assert (row["model"], row["variant"], row["status"]) == (odd, f"../{odd}", "ok")
    assert os.listdir(tmp_path) == [odd] and not list(tmp_path.rglob("hit"))  # noqa: PTH208

    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert token not in stderr and token.encode() not in written
    for switch in ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
        assert f"'{switch}': '1'".encode() in written


def test_a_name_cannot_leave_the_results_directory(project):
    project.write()
    with (project.directory / "sweep.yaml").open("a") as file:
        file.write("name: x/../../outside\n")
    assert re.search("name.*remove slashes", project.run(status=2).stderr)
    assert not list(project.directory.rglob("outside"))


def test_a_timed_job_waits_for_an_orphan_that_survived(project):
    project.write()
    hold = (
        "import fcntl, sys; f = open('machine.lock', 'w'); fcntl.flock(f, fcntl.LOCK_SH); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", hold], cwd=project.directory, stdin=subprocess.PIPE
    ) as orphan:
        run = project.start()
        wait_for(lambda: "Waiting for another" in (project.directory / "sweep.out").read_text())
        assert not any(event.get("prompt") == 8 for event in project.read_events())
        orphan.stdin.write(b"\n")
    assert run.wait() == 0 and project.read_rows()[0]["status"] == "ok"


def test_a_finalist_that_crashes_while_being_confirmed_fails_alone(project):
    project.write(variants={"v": make_toy_variant(["a", "b", "c"])})
    project.set_faults({"precision": "a", "prompt": 8, "do": "sleep_briefly"})
    project.run()
    project.write(variants={"v": make_toy_variant(["a", "b", "c"])}, confirm=True)
    project.set_faults({"precision": "b", "at": "generate", "do": "raise_segfault"})
    project.run(status=1)
    crashed, other = project.read_statuses()["b", 8], project.read_statuses()["c", 8]
    assert (crashed["status"], crashed["recommended"]) == ("failed", False)
    assert "in a confirm round, the engine crashed (SIGSEGV)" in crashed["reason"]
    assert other["verdict"] is not None
