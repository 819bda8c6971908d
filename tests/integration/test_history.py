"""Measuring again keeps what was measured before, and cleaning keeps all that is in use."""

import json
import os
import shutil
import signal

import pytest

from gensweep.store.cache import create_entry_lock
from toy_sweeps import REPORTING, ToyProject, make_grid, make_toy_variant, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path, tiny_model):
    return ToyProject(tmp_path / "project", tiny_model())


def read_raw_samples(project):
    files = [*project.cache.glob("measure_speed/**/record.json")]
    files += project.cache.glob("confirm_winners/**/record.json")
    return {file: file.read_bytes() for file in files}


def test_fresh_times_and_confirms_again_and_keeps_every_earlier_run(project):
    project.write(variants={"v": make_toy_variant(["a", "b"])}, confirm=True)
    project.set_faults({"precision": "a", "prompt": 8, "do": "sleep_briefly"})
    project.run()
    before, first = read_raw_samples(project), project.read_document()

    ran = project.run("--fresh")
    assert (ran.stages, ran.exported) == ({"measure_speed", "confirm_winners"}, [])
    assert before.items() < read_raw_samples(project).items()
    assert project.run().jobs == set()

    old, new = sorted(project.directory.glob("results/sweep/history/*"))
    assert [json.loads(file.read_bytes()) for file in (old, new)] == [
        first,
        project.read_document(),
    ]
    compared = project.run_command("compare", old, "results/sweep").stdout
    assert f"OLD: sweep, {first['created_at']}" in compared and "v b" in compared


def test_forcerun_measure_speed_times_again_and_keeps_the_artifact(project):
    project.write()
    project.run()
    ran = project.run("--forcerun", "measure_speed")
    assert (ran.jobs, ran.timed) == ({"measure_speed", *REPORTING}, {("a", 8)})
    assert sorted(file.parent.name for file in read_raw_samples(project)) == ["1", "2"]
    assert "/2@" in project.read_document()["details"][0]["measurement"]


def test_a_fresh_run_that_was_killed_goes_on_where_it_was(project):
    project.write(workloads=make_grid(8, 9))
    project.run()
    project.set_faults({"prompt": 9, "do": "sleep_forever"})
    seen, process = len(project.read_events()), project.start("sweep", "--fresh")
    wait_for(lambda: any(event.get("prompt") == 9 for event in project.read_events()[seen:]))
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    project.set_faults()
    assert project.run("--fresh").timed == {("a", 9)}
    assert project.run("--fresh").timed == {("a", 8), ("a", 9)}


def test_clean_frees_only_artifacts_that_no_sweep_uses(project, tmp_path):
    project.write(variants={"v": make_toy_variant(["a", "b", "c"])})
    project.run()
    project.write("other", variants={"v": make_toy_variant("b")})
    project.run("--until", "export_artifact", name="other")
    project.write()
    project.run("--until", "export_artifact")
    samples, exports = read_raw_samples(project), project.cache / "export_artifact"
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "precious").touch()
    (exports / "link").symlink_to(outside)
    (unused,) = exports.glob("*-c-*/")
    (unused / "link").symlink_to(outside)

    def list_history():
        return sorted(file.parent.name.split("-")[-2] for file in exports.glob("*/entry.json"))

    shown = project.run_command("clean", "--dry-run").stdout
    assert "measure_speed" in shown and unused.name in shown and list_history() == ["a", "b", "c"]
    with create_entry_lock(unused):
        project.run_command("clean")
    assert list_history() == ["a", "b", "c"]
    project.run_command("clean")
    assert list_history() == ["a", "b"]
    shutil.rmtree(project.directory / "results/other")
    project.run_command("clean")
    assert (
        list_history() == ["a"]
        and read_raw_samples(project) == samples
        and (outside / "precious").exists()
    )
    assert (
        "not a gensweep cache"
        in project.run_command("clean", "--cache-dir", outside, status=2).stderr
    )

    project.write(variants={"v": make_toy_variant(["a", "b"])})
    ran = project.run()
    assert (ran.exported, ran.timed) == (["b"], set())
