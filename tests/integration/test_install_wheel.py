"""The sdist builds a wheel, and the wheel does the main job far from the checkout."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gensweep.runtime import requirements
from gensweep.runtime.uv import run_uv
from locations import ROOT
from sweeps import FAST, Project

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNTIME_EXTRAS = {k: v for k, v in PROJECT["optional-dependencies"].items() if k != "dev"}
DECLARED = [
    Requirement(line)
    for lines in (PROJECT["dependencies"], *RUNTIME_EXTRAS.values())
    for line in lines
]
SET_NAMES = sorted(file.stem for file in (ROOT / "envs").glob("*.in"))


def run_program(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def list_imported_modules():
    for file in (ROOT / "workflow" / "gensweep").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_program(
        sys.executable, "-m", "build", "--outdir", directory, ROOT
    )  # builds the wheel from the sdist
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """A new environment with the wheel, on Python 3.15, which ONNX Runtime has no build for."""
    if not shutil.which("python3.15") and not os.environ.get("CI"):
        pytest.skip("python3.15 is not on PATH")
    directory = tmp_path_factory.mktemp("venv")
    run_uv(["venv", "--python=3.15", directory], directory)
    constraints = f"--constraints={ROOT / 'envs' / 'main.lock'}"
    run_uv(["pip", "install", f"--python={directory}", constraints, wheel], directory)
    yield directory
    shutil.rmtree(directory)


def test_every_library_that_gensweep_imports_is_declared():
    declared = {canonicalize_name(requirement.name) for requirement in DECLARED}
    declared |= requirements.read_requirements(*SET_NAMES).keys()
    providers = metadata.packages_distributions()
    modules = (set(list_imported_modules()) & providers.keys()) - {"gensweep"}
    assert {"torch", "yaml"} <= modules
    assert {m for m in modules if not declared & set(map(canonicalize_name, providers[m]))} == set()


def test_published_dependencies_have_lower_bounds_only():
    assert {bound.operator for one in DECLARED for bound in one.specifier} == {">="}


@pytest.mark.parametrize("name", ["main", *SET_NAMES])
def test_each_lock_satisfies_its_requirements(name):
    pins = requirements.merge_locks(name)
    versions = {requirements.get_package_name(p): requirements.get_pinned_version(p) for p in pins}
    for one in DECLARED if name == "main" else requirements.read_requirements(name).values():
        assert versions[one.name] in one.specifier, f"{one}: run `make lock`"


@pytest.mark.parametrize("name", sorted(set(SET_NAMES) - {"openvino-export"}))
def test_engines_run_on_the_main_environments_torch_and_transformers(name):
    pins = [
        p for p in requirements.merge_locks("main") if p.startswith(("torch=", "transformers="))
    ]
    assert len(pins) == 2
    assert set(pins) <= set(requirements.merge_locks(name))


def test_the_main_environment_satisfies_the_torch_engine():
    declared = {one.name: one.specifier for one in DECLARED}
    for name, requirement in requirements.read_requirements("torch").items():
        assert declared[name] == requirement.specifier


@pytest.mark.slow
def test_the_wheel_carries_the_pipeline_and_the_package_data(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    patterns = ("Snakefile", "config.yaml", "prompts.jsonl", "workflow/rules/*", "scripts/*.py")
    patterns += (".python-version",)
    files = [f for pattern in (*patterns, "profiles/*/*", "envs/*") for f in ROOT.glob(pattern)]
    assert {f"gensweep/pipeline/{file.relative_to(ROOT)}" for file in files} <= names
    assert {"gensweep/py.typed", "gensweep/core/text/passages.txt"} <= names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert not [name for name in names if "__pycache__" in name]


@pytest.mark.slow
def test_init_and_run_work_from_the_wheel(installed, tiny_model, tmp_path):
    project = Project(tmp_path)
    environment = {k: v for k, v in project.environment.items() if k != "PYTHONPATH"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # uv compiled none
    index = {"cwd": tmp_path, "env": environment}
    home = "from gensweep.core.paths import PIPELINE; print(PIPELINE)"
    assert run_program(installed / "bin" / "python", "-c", home, **index).startswith(str(installed))

    gensweep = installed / "bin" / "gensweep"
    (tmp_path / "prompts.txt").write_text("Once upon a time\nWhat is a tuple?\n")
    run_program(
        gensweep, "init", "--model", tiny_model(), "--prompts", "prompts.txt", "--slurm", **index
    )
    assert "executor: slurm" in (tmp_path / "profiles" / "slurm" / "config.yaml").read_text()

    config = yaml.safe_load((tmp_path / "sweep.yaml").read_text())
    baseline = next(iter(config["variants"].values()))
    config["variants"] = {
        "base": baseline | {"threads": 1},
        "onnx": {"engine": "onnxruntime", "precision": "int8", "threads": 1},
        "openvino": {"engine": "openvino", "precision": "int8", "threads": 1},
    }
    project.write(**config | {"measure": FAST, "quality": False, "confirm": False})
    run_program(gensweep, "run", "sweep.yaml", **index)
    name = config.get("name", "sweep")
    rows = project.read_rows(name)
    assert {(row["engine"], row["status"]) for row in rows} == {
        ("torch", "ok"),
        ("onnxruntime", "ok"),
        ("openvino", "ok"),
    }
    pythons = [row["versions"].rpartition("python ")[2][:4] for row in rows]
    assert pythons == ["3.15", "3.14", "3.14"]
    assert run_program(gensweep, "--version", **index) == f"gensweep {PROJECT['version']}\n"
    assert all(float(row["tokens_per_s"]) > 0 for row in rows)
    assert "onnxruntime" in (tmp_path / "results" / name / "report.html").read_text()
