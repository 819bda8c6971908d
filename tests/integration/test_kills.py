"""Killed at any moment, a sweep resumes by the same command and ends as an undisturbed one does."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from toy_sweeps import ToyProject, is_running, make_grid, make_toy_variant, wait_for

pytestmark = pytest.mark.slow

KILLS = {
    "group": lambda pid: os.killpg(pid, signal.SIGKILL),
    "main process": lambda pid: os.kill(pid, signal.SIGKILL),
    "Ctrl-C": lambda pid: os.killpg(pid, signal.SIGINT),
}
CONFIG = {"variants": {"v": make_toy_variant(["a", "b"])}, "workloads": make_grid(*range(8, 16))}
CALLS_PER_CELL = 3
JOB_CPU_S = 0.6  # about what a job takes to start and begin its work


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, tiny_model):
    project = ToyProject(tmp_path_factory.mktemp("undisturbed"), tiny_model())
    project.write(**CONFIG)
    project.run()
    return project


def list_group_commands(group):
    """The command line of each live process that a run started."""
    found = {}
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group and is_running(pid):
                found[pid] = " ".join(psutil.Process(pid).cmdline())
    return found


def wait_for_stage(project, run, stage, chance):
    """Moments are counted in work done, so that they fall alike on a slow machine."""
    if stage == "engine":
        steps = len(project.read_events()) + chance.randint(1, 9)
        wait_for(lambda: len(project.read_events()) >= steps or run.poll() is not None)
        time.sleep(chance.uniform(0, 0.02))
        return
    seen, cpu_s = set(), chance.uniform(0.05, 0.1 if stage == "summarize.py" else JOB_CPU_S)

    def has_come():
        now = {pid for pid, command in list_group_commands(run.pid).items() if stage in command}
        seen.update(now)
        with suppress(psutil.NoSuchProcess):
            return any(sum(psutil.Process(pid).cpu_times()[:2]) >= cpu_s for pid in now) or (
                seen - now or run.poll() is not None
            )
        return True

    wait_for(has_come)


@pytest.mark.parametrize("seed", range(4))
def test_five_kills_in_a_row_lose_nothing_but_cells_in_flight(
    seed, undisturbed, tmp_path, tiny_model
):
    project, chance = ToyProject(tmp_path, tiny_model(), warm=seed > 0), random.Random(seed)
    project.write(**CONFIG)
    early = ("encode_prompts.py", "snakemake", "export_artifact.py", "snakemake")[seed]
    late = ("aggregate.py", "render_report.py", "summarize.py", "aggregate.py")[seed]
    stages = [early, "engine", chance.choice(["measure_speed.py", "engine"]), "engine", late]
    finished = {}
    for number, stage in enumerate(stages):
        run = project.start()
        wait_for_stage(project, run, stage, chance)
        list(KILLS.values())[(seed + number) % len(KILLS)](run.pid)
        assert run.wait() != 0, f"the sweep ended before its kill in {stage}"
        assert finished.items() <= project.list_entries().items()
        finished = {k: v for k, v in project.list_entries().items() if ".building" not in k}

    assert not project.run().timed
    assert finished.items() <= project.list_entries().items()
    assert project.read_outputs() == undisturbed.read_outputs()
    for ours, theirs in zip(project.read_rows(), undisturbed.read_rows(), strict=True):
        for column in ("cell_id", "status", "samples", "output_tokens"):
            assert ours[column] == theirs[column]
    timed = [event for event in project.read_events() if event.get("prompt", 0) >= 8]
    calls = Counter((event["precision"], event["prompt"]) for event in timed)
    assert calls.total() <= CALLS_PER_CELL * (len(calls) + stages.count("engine") + 1)
    pids = [event["pid"] for event in timed]
    assert pids == sorted(pids, key=pids.index), "two engines were timed side by side"


@pytest.mark.parametrize("how", ["main process", "Ctrl-C"])
def test_a_kill_ends_even_a_hung_engine_and_its_children(how, tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    project.write()
    project.set_faults(
        {"at": "export", "do": "start_children"}, {"at": "export", "do": "sleep_forever"}
    )
    run = project.start()
    try:
        wait_for(lambda: sum(event["at"] == "child" for event in project.read_events()) == 2)
        KILLS[how](run.pid)
        run.wait()
        wait_for(lambda: not list_group_commands(run.pid))
    finally:
        with suppress(ProcessLookupError):
            KILLS["group"](run.pid)
    assert not list(project.cache.glob("export_artifact/*/entry.json"))
    assert "Error" not in (project.directory / "sweep.out").read_text()


def test_a_killed_job_is_named_in_one_line(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    project.write()
    project.set_faults({"at": "export", "do": "sleep_forever"})
    run = project.start()
    wait_for(project.read_events)
    psutil.Process(project.read_events()[0]["pid"]).parent().kill()
    assert run.wait() == 1
    printed = (project.directory / "sweep.out").read_text()
    assert "error: a job of export_artifact was killed" in printed and "Error" not in printed
