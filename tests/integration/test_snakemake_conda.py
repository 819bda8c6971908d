"""`--sdm conda`. The test that builds the environment takes minutes, and needs conda on PATH.

Set SNAKEMAKE_CONDA_PREFIX to a directory to keep that environment for the next run.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gensweep.core.errors import UserError
from gensweep.core.paths import PIPELINE
from gensweep.launch import conda_env
from locations import SUPPORT
from requirements import require_program
from sweeps import Project

ENVS = PIPELINE / "envs"
LOCK = ENVS / "main.lock"


def test_the_environment_changes_with_the_lock():
    checksum = subprocess.run(["cksum"], input=LOCK.read_bytes(), capture_output=True).stdout
    assert b"# lock: " + checksum in (ENVS / "gensweep.yaml").read_bytes(), "run `make lock`"


def test_planning_with_other_engine_versions_than_the_jobs_is_refused(tmp_path):
    conda_env.check_versions(LOCK)
    other = tmp_path / "other.lock"
    other.write_text(re.sub(r"(?m)^onnxruntime==.*", "onnxruntime==1.0", LOCK.read_text()))
    with pytest.raises(UserError, match=r"jobs run onnxruntime==1\.0"):
        conda_env.check_versions(other)


def test_jobs_can_import_gensweep_and_nothing_that_lies_beside_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GENSWEEP_REQUIREMENTS", "")
    monkeypatch.setenv("GENSWEEP_IMPORT_PATH", "")
    conda_env.prepare_conda_jobs(LOCK)
    assert [path.name for path in conda_env.IMPORT_DIRECTORY.iterdir()] == ["gensweep"]
    bare = [sys.executable, "-S", "-c", "import gensweep.core.errors"]
    subprocess.run(bare, env={"PYTHONPATH": str(conda_env.IMPORT_DIRECTORY)}, check=True)


@pytest.mark.slow
def test_jobs_run_in_the_conda_environment(tmp_path, tiny_model):
    require_program("conda")
    project = Project(tmp_path)
    shutil.copy(SUPPORT / "slurm_engine.py", tmp_path)
    variants = {
        "onnx": {"engine": "onnxruntime", "threads": 1},
        "probe": {"engine": "slurm_engine.py:Probe", "threads": 1},
    }
    grid = {"grid": {"prompt_tokens": 8, "new_tokens": 4}}
    project.write(models={"m": tiny_model()}, variants=variants, workloads=grid)
    project.run("--sdm", "conda")
    assert [row["status"] for row in project.read_rows()] == ["ok", "ok"]
    prefix = project.read_document()["details"][1]["settings"]["prefix"]
    assert prefix != sys.prefix
    assert Path(prefix, "conda-meta").is_dir()
