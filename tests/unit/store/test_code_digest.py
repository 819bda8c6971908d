"""Editing a module changes the key of every result that it shapes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from gensweep.core.paths import PACKAGE, PIPELINE
from gensweep.engines import BUILT_IN
from gensweep.store.code_digest import WORKER, list_module_files
from sweeps import Project

STAGES = sorted(f"stages.{file.stem}" for file in (PACKAGE / "stages").glob("[!_]*.py"))
LIST_IMPORTED = """
import importlib, json, sys
importlib.import_module(f"gensweep.{sys.argv[1]}")
print(json.dumps([m.__file__ for name, m in sys.modules.items() if name.startswith("gensweep")]))
"""
LIST_KEYS = """
import json
from pathlib import Path
from gensweep.config.load import load_config
from gensweep.plan.options import RunOptions
from gensweep.plan.sweep import plan_sweep
sweep = plan_sweep(load_config(Path("sweep.yaml")), Path("sweep.yaml"), RunOptions())
timings = {one.columns["variant"]: str(one.cell.trial.timing) for one in sweep.plan.listings}
print(json.dumps({**timings, "report": sweep.last.id}))
"""


@pytest.mark.parametrize("name", [*STAGES, WORKER, *(f"engines.{one}.engine" for one in BUILT_IN)])
def test_every_module_that_python_imports_is_found(name):
    imported = json.loads(subprocess.check_output([sys.executable, "-c", LIST_IMPORTED, name]))
    assert set(imported) <= set(map(str, list_module_files(name))) | {str(PACKAGE / "__init__.py")}


def test_a_root_that_does_not_exist_raises():
    with pytest.raises(FileNotFoundError):
        list_module_files("stages.moved_away")


@pytest.fixture(scope="module")
def list_keys(tmp_path_factory, tiny_model):
    """The keys that a copy of gensweep plans, after an edit to one of its files."""
    project = Project(tmp_path_factory.mktemp("keys"))
    copy = shutil.copytree(PACKAGE, project.directory / "workflow" / "gensweep")
    shutil.copytree(PIPELINE / "envs", project.directory / "envs")
    shutil.copy(PIPELINE / ".python-version", project.directory)
    variants = {engine: {"engine": engine} for engine in ("torch", "ctranslate2")}
    grid = {"grid": {"prompt_tokens": 8, "new_tokens": 4}}
    project.write(models={"m": tiny_model()}, variants=variants, workloads=grid)

    def plan(file=None):
        if file:
            (copy / file).write_text((copy / file).read_text() + "\n")
        environment = os.environ | {"PYTHONPATH": str(copy.parent)}
        command = [sys.executable, "-c", LIST_KEYS]
        return json.loads(subprocess.check_output(command, cwd=project.directory, env=environment))

    return plan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("engines/base.py", {"torch", "ctranslate2"}),
        ("worker/clock.py", {"torch", "ctranslate2"}),
        ("core/text/passages.txt", {"torch", "ctranslate2"}),
        ("engines/torch/static_attention.py", {"torch"}),
        ("engines/ctranslate2/exporter.py", {"ctranslate2"}),
        ("report/html.py", set()),
        ("report/page/table.js", set()),
    ],
)
def test_an_edit_outdates_the_timings_that_it_shapes_and_no_others(list_keys, file, expected):
    before, after = list_keys(), list_keys(file)
    assert {name for name in before if before[name] != after[name]} == expected | {"report"}
