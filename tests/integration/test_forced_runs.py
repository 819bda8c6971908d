"""Snakemake's options through `gensweep run`, and `gensweep.run_sweep`."""

import os
import subprocess
import sys

import pytest

import gensweep
from sweeps import FAST
from toy_sweeps import ToyProject, make_grid, make_toy_variant

pytestmark = pytest.mark.slow


def list_files(project):
    files = (file for file in project.directory.rglob("*") if ".snakemake" not in file.parts)
    return {file: file.stat().st_mtime_ns for file in files if file != project.directory}


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_model):
    project = ToyProject(tmp_path_factory.mktemp("forced"), tiny_model())
    project.write()
    before = list_files(project)
    assert "export_artifact" in project.run_command("run", "-n", "sweep.yaml").stdout
    assert list_files(project) == before
    ran = project.run("--until", "export_artifact")
    assert (len(ran.exported), ran.timed) == (1, set())
    assert "profile" not in ran.stderr
    assert not project.run().exported
    return project


def test_a_forced_export_is_redone_with_what_depends_on_it(project):
    ran = project.run("--forcerun", "export_artifact")
    assert ran.stages == {"export_artifact", "measure_speed"}
    assert len(ran.exported) == len(ran.timed) == 1
    assert not project.run().jobs


def test_each_fresh_run_that_stops_early_times_again(project):
    for _ in range(2):
        assert project.run("--fresh", "--until", "measure_speed").timed
    assert not project.run().timed


def test_forcing_a_later_rule_or_one_without_jobs_times_nothing(project):
    ran = project.run("--forcerun", "render_report", "prepare_model")
    assert (ran.jobs, ran.built) == ({"render_report", "summarize"}, set())


def test_options_that_only_show_change_no_file(project):
    (record,) = project.cache.glob("export_artifact/*/record.json")
    content = record.read_bytes()
    record.write_bytes(bytes(len(content)))  # as a power cut leaves it
    before = list_files(project)
    planned = project.run_command("run", "--cores", "1", "-n", "sweep.yaml").stdout
    assert "export_artifact" in planned
    summary = project.run_command("run", "--summary", "sweep.yaml").stdout.splitlines()
    pending = {line.split("/")[3] for line in summary if line.endswith("update pending")}
    assert "export_artifact" in pending and "encode_prompts" not in pending
    assert "dashed" in project.run_command("run", "--dag", "dot", "sweep.yaml").stdout
    assert list_files(project) == before
    assert len(project.run().exported) == 1


def test_a_closed_pipe_ends_a_dry_run_without_a_traceback(project):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "gensweep", "run", "-n", "--fresh", "sweep.yaml"]
    done = subprocess.run(command, cwd=project.directory, stdout=write_end, stderr=subprocess.PIPE)
    assert b"Traceback" not in done.stderr and b"Error" not in done.stderr


def test_results_that_cannot_be_written_give_one_line(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model(), warm=False)
    project.write()
    (tmp_path / "results").mkdir(exist_ok=True)
    (tmp_path / "results" / ".jobs").touch()  # root ignores permissions
    (line,) = project.run_command("run", "sweep.yaml", status=2).stderr.splitlines()
    assert line.startswith("error: could not write results/.jobs")


def test_run_sweep_returns_the_results_with_their_failed_cells(project, monkeypatch):
    for name in ("TOY", "GENSWEEP_LOCK"):
        monkeypatch.setenv(name, project.environment[name])
    config = {
        "name": "api",
        "models": {"m": "model"},
        "variants": {"v": make_toy_variant()},
        "workloads": make_grid(8, 9),
        "measure": FAST | {"call_timeout": 2},
        "quality": False,
        "confirm": False,
    }
    project.set_faults({"at": "load", "do": "sleep_forever"})
    cells = gensweep.run_sweep(config, project.directory).cells
    project.set_faults()
    assert cells["status"].tolist() == ["ok", "failed"]  # the first is cached
    assert "no progress in load" in cells["reason"][1]
    assert cells["cell_id"][0] == project.read_rows()[0]["cell_id"]
    with pytest.raises(gensweep.UserError, match="Did you mean 'models'"):
        gensweep.run_sweep({"model": "x"}, project.directory)
