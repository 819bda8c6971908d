"""Snakemake's own commands, run as in a checkout."""

import re
import shutil
import subprocess
import sys

import pytest

from gensweep.core.paths import PIPELINE
from locations import SUPPORT
from sweeps import Project

pytestmark = pytest.mark.slow

MINE = ("--configfile", "sweep.yaml")


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("checkout"))
    for name in ("Snakefile", "config.yaml", "prompts.jsonl"):
        shutil.copy(PIPELINE / name, project.directory)
    for name in ("workflow/rules", "scripts", "profiles", "envs"):
        shutil.copytree(PIPELINE / name, project.directory / name)
    shutil.copy(SUPPORT / "slurm_engine.py", project.directory)
    project.environment["HF_HUB_OFFLINE"] = "1"
    project.write(
        models={"mine": tiny_model()},
        variants={"probe": {"engine": "slurm_engine.py:Probe", "threads": 1}},
        workloads={"short": {"prompt_tokens": [8, 16], "new_tokens": 4}},
    )
    return project


@pytest.fixture(scope="module")
def finished(checkout):
    run_snakemake(checkout, "--cores", "4", *MINE)
    return checkout


def run_snakemake(project, *options, status=0):
    command = [sys.executable, "-m", "snakemake", *options]
    done = subprocess.run(
        command, cwd=project.directory, env=project.environment, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def parse_edges(dot):
    names = dict(re.findall(r'(\d+)\[label = "(\w+)', dot))
    return {(names[a], names[b]) for a, b in re.findall(r"(\d+) -> (\d+)", dot)}


def test_a_users_config_replaces_the_default_sweep(finished):
    cells = [(row["model"], row["variant"], row["workload"]) for row in finished.read_rows()]
    assert cells == [("mine", "probe", "short")] * 2
    config = finished.read_document()["config"]
    assert not config["datasets"]
    assert config["measure"]["max_seconds"] == 60  # config.yaml has 8
    assert not (finished.directory / "results" / "default").exists()


def test_the_workflow_passes_snakemakes_linter(checkout):
    assert "good condition" in run_snakemake(checkout, "--lint", *MINE)


@pytest.mark.parametrize("where", [("--cores", "4"), ("--profile", "profiles/slurm")])
def test_a_dry_run_counts_the_jobs_once_and_runs_none(finished, where):
    entries = set(finished.cache.rglob("entry.json"))
    output = run_snakemake(finished, "-n", *where, *MINE, "--forcerun", "measure_speed")
    counts = re.findall(r"(?m)^(\w+) +(\d+)$", output)
    assert counts.count(("measure_speed", "1")) == 1
    assert "export_artifact" not in dict(counts)
    assert set(finished.cache.rglob("entry.json")) == entries


@pytest.mark.parametrize("option", ["--dag", "--rulegraph"])
def test_the_graphs_show_what_a_timing_depends_on(checkout, option):
    shown = parse_edges(run_snakemake(checkout, option, *MINE))
    assert {("export_artifact", "measure_speed"), ("encode_prompts", "measure_speed")} <= shown
    assert ("aggregate", "render_report") in shown


def test_snakemakes_report_describes_the_rules(finished):
    assert "Missing metadata" not in run_snakemake(finished, *MINE, "--report", "workflow.html")
    assert "measure_speed" in (finished.directory / "workflow.html").read_text()


def test_a_bad_profile_setting_is_refused_without_a_traceback(checkout):
    options = ("-n", "--profile", "profiles/slurm", "--default-resources", "gpu_allocation=half")
    output = run_snakemake(checkout, *options, *MINE, status=2)
    assert "gpu_allocation = 'half'. Use `node` or `gpu`." in output
    assert "Traceback" not in output
