"""Selecting, building and using engines' environments, with the real uv."""

import os
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from pydantic_core import to_json

from gensweep.core.errors import EngineFailure
from gensweep.runtime import installer, requirements, selector
from gensweep.runtime.builder import EnvironmentBuild, build_environment
from gensweep.runtime.selector import EnvironmentRequest, EnvironmentSelector
from gensweep.runtime.uv import translate_failure
from gensweep.store.cache import is_reusable
from sweeps import Project

GRID = {"grid": {"prompt_tokens": 8, "new_tokens": 4}}
BUILD_SCRIPT = """
import sys
from pydantic import TypeAdapter
from gensweep.runtime.builder import EnvironmentBuild, build_environment
build_environment(TypeAdapter(EnvironmentBuild).validate_json(sys.argv[1]), print)
"""


def write_wheel(directory, name, version, requires=()):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requires]
    with zipfile.ZipFile(directory / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name.replace('-', '_')}.py", f"VERSION = {version!r}")
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(metadata))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{stem}.dist-info/RECORD", "")


class PackageIndex(ThreadingHTTPServer):
    """Serves the wheels in a directory on loopback. Requests wait while `is_open` is clear."""

    def __init__(self, directory):
        self.directory = directory
        self.is_open, self.was_asked = threading.Event(), threading.Event()
        self.is_open.set()
        super().__init__(("127.0.0.1", 0), IndexHandler)

    def handle_error(self, request, client_address):
        pass  # a killed client


class IndexHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.was_asked.set()
        self.server.is_open.wait(60)
        directory, name = self.server.directory, self.path.strip("/")
        if name.endswith(".whl"):
            body = (directory / name).read_bytes()
        else:
            wheels = directory.glob(f"{name.replace('-', '_')}-*.whl")
            body = "".join(f'<a href="/{file.name}">{file.name}</a>' for file in wheels).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    directory = tmp_path / "wheels"
    directory.mkdir()
    write_wheel(directory, "alpha", "1.0")
    server = PackageIndex(directory)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    yield server
    server.is_open.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def build(tmp_path, index):
    return EnvironmentBuild(tmp_path / "root", "demo", "3.14", ["alpha==1.0"], "pypi", [])


def read_alpha_version(build):
    command = [build.python, "-c", "import alpha; print(alpha.VERSION)"]
    return subprocess.check_output(command, text=True).strip()


def test_concurrent_builds_install_once(build):
    lines = []
    with ThreadPoolExecutor(3) as pool:
        built = list(pool.map(lambda _: build_environment(build, lines.append), range(3)))
    assert sorted(built) == [False, False, True]
    assert sum("Installed 1 package" in line for line in lines) == 1
    assert read_alpha_version(build) == "1.0"


def test_a_killed_build_is_absent_and_is_built_again(build, index):
    index.is_open.clear()
    command = [sys.executable, "-c", BUILD_SCRIPT, to_json(build)]
    with subprocess.Popen(command, start_new_session=True) as process:
        assert index.was_asked.wait(60)
        os.killpg(process.pid, signal.SIGKILL)
    assert build.python.exists()
    assert not is_reusable(build.directory)
    index.is_open.set()
    assert build_environment(build, print)
    assert read_alpha_version(build) == "1.0"


def test_environments_share_one_copy_of_a_release(build, index):
    write_wheel(index.directory, "beta", "1.0")
    builds = [build, replace(build, lock=["alpha==1.0", "beta==1.0"])]
    for one in builds:
        build_environment(one, print)
    first, second = (next(one.directory.glob("lib/*/site-packages/alpha.py")) for one in builds)
    assert first != second
    assert first.samefile(second)


def test_an_unreachable_index_names_the_environment_and_the_fix(build, index):
    index.shutdown()
    index.server_close()
    with pytest.raises(EngineFailure, match=r"the demo environment.*unreachable.*gensweep install"):
        build_environment(build, print)
    assert not build.directory.exists()


def test_a_missing_interpreter_says_what_to_install(build, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with pytest.raises(EngineFailure, match=r"Install python3\.99 with your package manager"):
        build_environment(replace(build, python_version="3.99"), print)


def test_an_unwritable_root_names_the_variable(build, tmp_path):
    (tmp_path / "root").write_text("a file")
    with pytest.raises(EngineFailure, match="Set GENSWEEP_ENVIRONMENTS to a writable directory"):
        build_environment(build, print)


def test_a_full_disk_and_credentials_in_uvs_output():
    full = "error: Failed to install: torch.whl\n  cause: No space left on device (os error 28)"
    assert "the disk is full. Free some space" in str(translate_failure(full))
    error = translate_failure("error: Bad reply from https://user:secret@index.example/simple")
    assert "secret" not in str(error) + "".join(error.__notes__)


@pytest.mark.parametrize("requires_cuda", [True, False])
def test_cuda_libraries_are_installed_only_if_the_torch_build_requires_them(
    build, index, requires_cuda
):
    write_wheel(index.directory, "torch", "2.0", ["nvidia-cublas"] if requires_cuda else [])
    for version in ("13.0", "13.1"):
        write_wheel(index.directory, "nvidia-cublas", version)
    build = replace(build, lock=["nvidia-cublas==13.0", "torch==2.0"])
    build_environment(build, print)
    installed = [path.name for path in build.directory.glob("lib/*/*/nvidia_cublas-*")]
    assert installed == (["nvidia_cublas-13.0.dist-info"] if requires_cuda else [])


@pytest.mark.parametrize("is_reachable", [True, False])
def test_the_cpu_build_of_torch_is_used_where_its_index_answers(monkeypatch, is_reachable):
    commands = []

    def record_command(arguments, *_, **__):
        commands.append(list(arguments))
        if "--dry-run" in arguments and not is_reachable:
            raise EngineFailure("the package index is unreachable")

    monkeypatch.setattr(installer, "run_uv", record_command)
    installer.install_lock(Path("python"), ["torch==2.0"], "cpu", print)
    assert ("--torch-backend=cpu" in commands[-1]) == is_reachable


@pytest.mark.parametrize(
    ("programs", "installed_version", "expected"),
    [
        ([], "2.16.0", "cpu"),
        (["nvidia-smi"], None, "pypi"),
        (["sbatch"], None, "pypi"),
        (["nvidia-smi"], "2.11.0+cu130", "cu130"),
    ],
)
def test_the_torch_backend_follows_the_machine(monkeypatch, programs, installed_version, expected):
    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)
    monkeypatch.setattr(installer.shutil, "which", lambda program: program in programs)
    assert installer.select_torch_backend(installed_version) == expected


@pytest.mark.parametrize(("torch_version", "is_managed"), [("2.11.0+cu130", False), ("2.4", True)])
def test_an_installed_engine_runs_in_place_if_its_version_is_suitable(
    monkeypatch, torch_version, is_managed
):
    get_version = selector.get_installed_version
    monkeypatch.setattr(
        selector,
        "get_installed_version",
        lambda name, python=None: torch_version if name == "torch" else get_version(name),
    )
    assert EnvironmentSelector().select(EnvironmentRequest(("torch",))).is_managed == is_managed


def test_a_target_and_its_draft_share_an_environment(monkeypatch):
    monkeypatch.setattr(selector, "get_installed_version", lambda name, python=None: None)
    chooser = EnvironmentSelector()

    def select(*engines):
        return chooser.select(EnvironmentRequest(engines))

    assert select("torch", "openvino") == select("openvino")
    names = list(
        map(requirements.get_package_name, chooser.builds[select("llamacpp", "openvino")].lock)
    )
    assert {"llama-cpp-python", "openvino-genai"} <= set(names)
    assert names.count("numpy") == 1
    assert chooser.select_for_export(EnvironmentRequest(("openvino",))) != select("openvino")


@pytest.mark.slow
def test_packages_compare_two_releases_and_a_bad_entry_costs_only_its_cells(tmp_path, tiny_model):
    project = Project(tmp_path)
    packages = {
        "latest": [],
        "older": ["transformers==5.15.1"],
        "absent": ["transformers==0.0.999"],
        "malformed": "transformers=5",
    }
    variants = {k: {"engine": "torch", "threads": 1, "packages": v} for k, v in packages.items()}
    project.write(models={"m": tiny_model()}, variants=variants, workloads=GRID)
    project.run(status=1)
    latest, older, absent, malformed = project.read_rows()
    assert [row["status"] for row in project.read_rows()] == ["ok", "ok", "failed", "failed"]
    installed = f"transformers {selector.get_installed_version('transformers')}"
    assert installed != "transformers 5.15.1"
    assert older["versions"] == latest["versions"].replace(installed, "transformers 5.15.1")
    assert project.read_document()["versions"]["transformers (transformers==5.15.1)"] == "5.15.1"
    assert "[transformers==0.0.999] for torch" in absent["reason"]
    assert "Correct the name or the version" in absent["reason"]
    assert "Write it as in transformers==5.15.1" in malformed["reason"]
    assert len(absent["reason"]) < 500


@pytest.mark.slow
def test_a_failed_build_costs_only_its_engines_cells_and_is_retried(tmp_path, tiny_model):
    project = Project(tmp_path)
    variants = {name: {"engine": name, "threads": 1} for name in ("torch", "openvino")}
    project.write(models={"m": tiny_model()}, variants=variants, workloads=GRID)
    online = project.environment | {"GENSWEEP_ENVIRONMENTS": str(tmp_path / "environments")}
    project.environment = online | {"UV_OFFLINE": "1", "UV_CACHE_DIR": str(tmp_path / "empty")}
    project.run(status=1)
    torch, openvino = project.read_rows()
    assert (torch["status"], openvino["status"]) == ("ok", "failed")
    assert "could not build the openvino-export environment" in openvino["reason"]
    assert "unreachable" in project.run_command("install", "openvino", status=1).stderr

    project.environment = online
    assert "Building the openvino environment" in project.run().stderr
    assert [row["status"] for row in project.read_rows()] == ["ok", "ok"]
    assert project.read_rows()[0]["measured_at"] == torch["measured_at"]
    assert project.run_command("install", "sweep.yaml").stderr == ""

    (tmp_path / "environments").rename(tmp_path / "moved")
    assert "is up to date" in project.run().stderr
    assert not (tmp_path / "environments").exists()


def test_install_names_the_engines(tmp_path):
    stderr = Project(tmp_path).run_command("install", "openvin", status=2).stderr
    assert "Did you mean 'openvino'?" in stderr
