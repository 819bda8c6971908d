"""requirements.txt: what a shipped directory imports, at the versions that were measured."""

import json
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gensweep.core.errors import UserError
from gensweep.runtime.installer import CUDA_DEPENDENCY
from gensweep.runtime.requirements import read_requirements
from gensweep.runtime.selector import EXPORT, EnvironmentRequest
from gensweep.servers import LAUNCHERS
from gensweep.ship.measured_cell import RERUN, MeasuredCell
from gensweep.ship.standalone.settings import (
    EXPORT_REQUIREMENTS,
    REFRESH_REQUIREMENTS,
    TOKENIZER_DIRECTORY,
    RefreshSettings,
)
from gensweep.specs.servers import LaunchedServer
from gensweep.store.code_digest import list_imported_packages

REQUIREMENTS = "requirements.txt"
# What run.py imports beside an engine. Other libraries are those that the engine's process read.
BASE_PACKAGES = (
    *("filelock", "jinja2", "numpy", "nvidia-ml-py", "psutil", "pydantic"),
    *("tokenizers", "transformers"),
)
CLIENT_PACKAGES = ("aiohttp", "uvloop")
ENGINE_PACKAGES = {"torch": ("accelerate", "safetensors")}  # beyond those that it declares
CUDA_PACKAGES = {"ctranslate2": ("nvidia-cublas-cu12",), "onnxruntime": ("torch",)}  # CUDA itself
TOKENIZER_PACKAGES = {  # by the pattern of a file that needs them
    "*.model": ("sentencepiece", "protobuf", "tiktoken"),
    "*.spm": ("sentencepiece", "sacremoses"),
    "*.tiktoken": ("tiktoken",),
    "tekken.json": ("mistral-common",),
}
DESCRIBE_INTERPRETER = """
import json, platform, sys
from importlib.metadata import packages_distributions
sys.path[:] = filter(None, sys.path)
print(json.dumps([platform.python_version(), sys.path, packages_distributions()]))
"""


@dataclass(frozen=True)
class Interpreter:
    """What a Python has installed."""

    version: str
    distributions: dict[str, metadata.Distribution]  # by normalized name
    providers: dict[str, list[str]]  # the distributions behind each top-level import


@dataclass(frozen=True)
class Requirements:
    """An environment for a shipped directory."""

    python_version: str  # such as 3.14
    pins: list[str]
    torch_backend: str | None  # such as cpu, where the measured torch names its build


def read_interpreter(python: str | None) -> Interpreter:
    """With `python` None, the running interpreter."""
    command = [python or sys.executable, "-c", DESCRIBE_INTERPRETER]
    try:
        output = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        raise UserError(f"{python} is no longer a working Python. {RERUN}") from None
    version, paths, providers = json.loads(output)
    found = [one for one in metadata.distributions(path=paths) if one.metadata]
    return Interpreter(version, {canonicalize_name(d.name): d for d in reversed(found)}, providers)


def resolve_requirement_files(
    cell: MeasuredCell, directory: Path, refresh: RefreshSettings
) -> dict[str, Requirements]:
    """By file name. `directory` already has its plug-ins, remote code and tokenizer."""
    target = cell.runner.target
    files = {
        REQUIREMENTS: _resolve_requirements(cell, directory, ["peft"] * bool(target.setup.adapter))
    }
    if refresh.base:
        request = EnvironmentRequest((target.engine,), target.setup.device.partition(":")[0])
        names = read_requirements(*request.set_names)
        files[REFRESH_REQUIREMENTS] = _resolve_requirements(cell, directory, names)
    if refresh.base and target.export_environment:
        interpreter = read_interpreter(target.export_environment.python)
        names = read_requirements(*EnvironmentRequest((target.engine,), EXPORT).set_names)
        files[EXPORT_REQUIREMENTS] = _pin_packages(
            names, interpreter.distributions, interpreter.version
        )
    return files


def _resolve_requirements(
    cell: MeasuredCell, directory: Path, extra_names: Iterable[str]
) -> Requirements:
    runner, server = cell.runner, cell.runner.server
    names, python = [*BASE_PACKAGES, *extra_names], runner.environment.python
    if server:
        names += [*CLIENT_PACKAGES, *LAUNCHERS[server.launcher].packages]
        if isinstance(server, LaunchedServer) and LAUNCHERS[server.launcher].packages:
            python = server.program
    measured = {} if server else {k: v for k, v in cell.timing.versions.items() if k != "python"}
    for artifact in () if server else runner.artifacts:
        names += ENGINE_PACKAGES.get(artifact.engine, ())
        names += CUDA_PACKAGES.get(artifact.engine, ()) if cell.timing.gpu else ()
    for pattern, packages in TOKENIZER_PACKAGES.items():
        names += packages if any((directory / TOKENIZER_DIRECTORY).glob(pattern)) else ()

    interpreter = read_interpreter(python)
    for name, version in measured.items():
        installed = interpreter.distributions.get(canonicalize_name(name))
        if not installed or installed.version != version:
            now = f"has {installed.version}" if installed else "lacks it"
            raise UserError(
                f"{name} {version} was timed, and {python or sys.executable} now {now}. {RERUN}"
            )
    user_code = [
        file for file in directory.glob("*/**/*.py") if not file.is_relative_to(directory / "lib")
    ]
    for module in list_imported_packages(user_code):
        names += interpreter.providers.get(module, ())
    # The sweep tokenized in gensweep's own interpreter, so an engine's may lack those libraries.
    own = read_interpreter(None).distributions if python else {}
    available = {k: v for k, v in (own | interpreter.distributions).items() if k != "gensweep"}
    return _pin_packages([*names, *measured], available, interpreter.version)


def _pin_packages(
    names: Iterable[str], available: dict[str, metadata.Distribution], python_version: str
) -> Requirements:
    required = _find_dependencies(names, available, python_version)
    torch_build = required["torch"].version.partition("+")[2] if "torch" in required else ""
    # torch's own pins select these, and its CPU build has none.
    pins = [
        format_pin(n, one) for n, one in sorted(required.items()) if not CUDA_DEPENDENCY.match(n)
    ]
    return Requirements(python_version.rpartition(".")[0], pins, torch_build or None)


def _find_dependencies(
    names: Iterable[str], available: dict[str, metadata.Distribution], python_version: str
) -> dict[str, metadata.Distribution]:
    """Those of `names` that are installed, and all that they require."""
    markers = {
        "python_full_version": python_version,
        "python_version": python_version.rpartition(".")[0],
    }
    queue = [(str(canonicalize_name(name)), "") for name in names]  # with an extra
    visited = set()
    for name, extra in queue:
        if name not in available or (name, extra) in visited:
            continue
        visited.add((name, extra))
        for requirement in map(Requirement, available[name].requires or ()):
            if not requirement.marker or requirement.marker.evaluate(markers | {"extra": extra}):
                dependency = canonicalize_name(requirement.name)
                queue += [(dependency, one) for one in ("", *requirement.extras)]
    return {name: available[name] for name, _ in visited}


def format_pin(name: str, distribution: metadata.Distribution) -> str:
    """A requirement for exactly this release, or for the commit or URL that it came from."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    fragment = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
    if vcs := origin.get("vcs_info"):
        return f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{fragment}"
    if origin.get("url", "").startswith(("https:", "http:")):
        return f"{name} @ {origin['url']}{fragment}"
    pin = f"{name}=={distribution.version.partition('+')[0]}"
    return f"{pin}  # measured from a local checkout" if "dir_info" in origin else pin
