"""Sweeps through profiles/slurm, on a real SLURM."""

import re
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml

from gensweep.core.machine import count_physical_cores
from gensweep.launch.cluster import TIMED_STAGES
from locations import SUPPORT
from mock_hub import MockHub
from slurm_node import CPUS, SlurmNode, require_slurm
from sweeps import Project

pytestmark = pytest.mark.slow

PROFILE = ("--profile", "profiles/slurm")
WITHOUT_ACCOUNTING = {
    "slurm-status-command": "squeue",
    "slurm-init-seconds-before-status-checks": 1,
    "seconds-between-status-checks": 1,
}
GRID = {"grid": {"prompt_tokens": 8, "new_tokens": 4}}


def make_probe_variant(precision, **settings):
    return {"engine": "slurm_engine.py:Probe", "precision": precision, **settings}


def edit_profile(project, retries=2, **resources):
    file = project.directory / "profiles" / "slurm" / "config.yaml"
    profile = yaml.safe_load(file.read_text()) | WITHOUT_ACCOUNTING | {"retries": retries}
    profile["default-resources"] |= resources
    file.write_text(yaml.safe_dump(profile))


def filter_by_rule(jobs, rule):
    return [job for job in jobs if job["rule"] == rule]


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    require_slurm()
    with SlurmNode(tmp_path_factory.mktemp("slurm")) as node:
        yield node


@pytest.fixture(scope="module")
def project(slurm, tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("my clüster"))
    shutil.copy(SUPPORT / "slurm_engine.py", project.directory)
    with MockHub() as hub:
        hub.push("org/tiny", {file.name: file.read_bytes() for file in tiny_model().iterdir()})
        project.environment = {
            name: value
            for name, value in project.environment.items()
            if not name.startswith(("HF_", "SLURM")) and "PROXY" not in name.upper()
        } | {"HF_ENDPOINT": hub.url, "HF_HOME": str(project.directory / "hf"), "PATH": slurm.path}
        project.run_command("init", "--slurm")
        yield project
        hub.shutdown()


@pytest.fixture(scope="module")
def sweep(slurm, project):
    """A CPU variant whose first export runs out of memory, and a variant that takes one GPU."""
    edit_profile(
        project,
        cpus_per_job=1,
        constraint="fast",
        gpu_allocation="gpu",
        gpu_partition="accelerated",
        gpu_model="mock-80gb",
    )
    variants = {
        "cpu": make_probe_variant("hungry"),
        "gpu": make_probe_variant("plain", device="cuda"),
    }
    project.write(models={"m": "org/tiny"}, variants=variants, workloads=GRID, confirm=True)
    planned = project.run("-n", *PROFILE).stdout
    stderr = project.run(*PROFILE).stderr
    details = project.read_document()["details"]
    return SimpleNamespace(
        planned=planned,
        stderr=stderr,
        jobs=slurm.list_jobs(),
        rows={row["variant"]: row for row in project.read_rows()},
        settings=dict(zip(variants, (one["settings"] for one in details), strict=True)),
    )


def test_only_the_heavy_stages_are_submitted(sweep, project):
    assert {job["rule"] for job in sweep.jobs} == {"export_artifact", *TIMED_STAGES}
    # The node cannot reach this Hub, so only the submit host can have fetched the weights.
    assert list(project.cache.glob("download_model/*/model/model.safetensors"))
    assert [row["status"] for row in sweep.rows.values()] == ["ok", "ok"]
    assert all(float(row["tokens_per_s"]) > 0 for row in sweep.rows.values())


def test_a_timed_job_holds_its_node_and_the_engine_sees_every_core(sweep):
    (job,) = [
        job for job in filter_by_rule(sweep.jobs, "measure_speed") if job["Partition"] == "main"
    ]
    assert (job["OverSubscribe"], int(job["NumCPUs"]), job["Features"]) == ("NO", CPUS, "fast")
    assert "gpu" not in job.get("TresPerJob", "")
    assert sweep.settings["cpu"]["cpus"] == CPUS
    row = sweep.rows["cpu"]
    assert (row["allocation"], int(row["threads"])) == ("node", count_physical_cores())


def test_a_gpu_variant_may_take_just_its_gpu(sweep):
    *jobs, _ = [job for job in sweep.jobs if job["Partition"] == "accelerated"]
    assert [job["rule"] for job in jobs] == ["export_artifact", "measure_speed"]
    for job in jobs:
        assert job["TresPerJob"].endswith("gpu:mock-80gb:1")
        assert (job["OverSubscribe"], job["NumCPUs"]) == ("OK", "1")
    assert sweep.settings["gpu"]["cpus"] == 1
    assert sweep.settings["gpu"]["lock"] != sweep.settings["cpu"]["lock"]
    assert (sweep.rows["gpu"]["allocation"], sweep.rows["gpu"]["threads"]) == ("gpu", "1")


def test_confirming_a_cpu_variant_against_a_gpu_takes_the_whole_node(sweep):
    (job,) = filter_by_rule(sweep.jobs, "confirm_winners")
    assert (job["OverSubscribe"], int(job["NumCPUs"])) == ("NO", CPUS)
    assert job["TresPerJob"].endswith("gpu:mock-80gb:1")
    assert sweep.rows["gpu"]["verdict"]


def test_an_export_that_runs_out_of_memory_is_retried_with_more_memory_and_time(sweep):
    exports = filter_by_rule(sweep.jobs, "export_artifact")
    first, second = [job for job in exports if job["Partition"] == "main"]
    assert (first["JobState"], second["JobState"]) == ("FAILED", "COMPLETED")
    memory = [int(job["MinMemoryNode"].removesuffix("M")) for job in (first, second)]
    assert memory[1] == 2 * memory[0]
    assert (first["TimeLimit"], second["TimeLimit"]) == (
        "00:20:00",
        "00:30:00",
    )  # the partition's limit


def test_progress_and_errors_reach_the_login_node(sweep):
    (failed,) = [job for job in sweep.jobs if job["JobState"] == "FAILED"]
    assert f"Submitted export_artifact as SLURM job {failed['JobId']}\n" in sweep.stderr
    assert f"error: export_artifact: SLURM-job '{failed['JobId']}' failed" in sweep.stderr
    assert "memory" in sweep.stderr
    assert sweep.stderr.count("[1/2] ") == sweep.stderr.count("[2/2] ") == 1


def test_a_dry_run_plans_what_the_real_run_does(sweep):
    counts = dict(re.findall(r"(?m)^(\w+) +(\d+)$", sweep.planned))
    completed = Counter(job["rule"] for job in sweep.jobs if job["JobState"] == "COMPLETED")
    assert completed == {rule: int(counts[rule]) for rule in ("export_artifact", *TIMED_STAGES)}


def test_a_rerun_submits_nothing(sweep, slurm, project):
    before = len(slurm.list_jobs())
    assert "up to date" in project.run(*PROFILE).stderr
    assert len(slurm.list_jobs()) == before


def test_other_hardware_is_timed_again_and_a_refusal_by_sbatch_is_shown(sweep, project, tmp_path):
    other = Project(shutil.copytree(project.directory, tmp_path / "copy", symlinks=True))
    other.environment = project.environment
    config = {
        "models": {"m": "org/tiny"},
        "variants": {"cpu": make_probe_variant("hungry")},
        "workloads": GRID,
    }
    other.write(cache_dir=project.cache, **config)
    assert re.search(r"timings +0 to do +1 cached", other.run("-n", *PROFILE).stderr)
    assert re.search(r"timings +1 to do", other.run("-n").stderr)  # the submit host is not the node
    edit_profile(other, retries=0, constraint="absent")
    stderr = other.run(*PROFILE, status=1).stderr
    assert "error: measure_speed: SLURM sbatch failed" in stderr
    (row,) = other.read_rows()  # the failed job did not block the report
    assert row["status"] == "failed" and "Invalid feature specification" in row["reason"]
    assert (other.directory / "results/sweep/report.html").exists()
    assert re.search(r"timings +1 to do", other.run("-n", *PROFILE).stderr)


def test_a_real_engine_is_exported_timed_and_judged_on_the_node(sweep, slurm, project):
    edit_profile(project, cpus_per_job=CPUS)
    before = len(slurm.list_jobs())
    variants = {"ct2": {"engine": "ctranslate2"}}
    project.write("real", models={"m": "org/tiny"}, variants=variants, workloads=GRID, quality=True)
    project.run(*PROFILE, name="real")
    rules = [job["rule"] for job in slurm.list_jobs()[before:]]
    assert rules == ["export_artifact", "measure_speed", "measure_quality"]
    (row,) = project.read_rows("real")
    assert (row["quality_gate"], row["allocation"], row["recommended"]) == ("pass", "node", "true")
