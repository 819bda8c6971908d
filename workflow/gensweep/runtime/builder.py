"""Building an environment from its lock, once per user."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from pydantic_core import to_json

from gensweep.core.errors import EngineFailure, UserError
from gensweep.runtime.installer import install_lock
from gensweep.runtime.interpreter import build_module_command
from gensweep.runtime.uv import NO_SPACE_FIX, run_uv
from gensweep.store.cache import (
    DISK_FULL_ERRNOS,
    Entry,
    compute_digest,
    is_reusable,
    make_slug,
    write_atomically,
)

ROOT_VARIABLE = "GENSWEEP_ENVIRONMENTS"
INTERPRETER = "bin/python"
LLAMA_CPP = "llama-cpp-python"


def get_environment_root() -> Path:
    """The directory of this user's environments."""
    default = platformdirs.user_cache_path("gensweep") / "environments"
    return Path(os.environ.get(ROOT_VARIABLE) or default).expanduser().absolute()


@dataclass(frozen=True)
class EnvironmentBuild:
    """All that decides an environment's content, and build_environment's job."""

    root: Path
    name: str  # its requirement sets, and any `packages`
    python_version: str
    lock: list[str]
    torch_backend: str
    cmake_arguments: list[str]  # for llama.cpp

    @property
    def key(self) -> str:
        """A digest of the content."""
        return compute_digest(
            self.python_version, self.lock, self.torch_backend, self.cmake_arguments
        )

    @property
    def directory(self) -> Path:
        """A cache entry that is also a virtual environment."""
        return self.root / f"{make_slug(self.name)}-{self.key}"

    @property
    def python(self) -> Path:
        """The environment's interpreter."""
        return self.directory / INTERPRETER


def build_environment(build: EnvironmentBuild, report: Callable[[str], None]) -> bool:
    """Build the environment unless it is complete, and return whether this call built it.

    It is built in its final directory, since virtual environments cannot be moved. entry.json is
    written last, so an interrupted build counts as absent.
    """
    if is_reusable(build.directory):
        return False
    try:
        build.root.mkdir(parents=True, exist_ok=True)
        with (build.root / f"{build.directory.name}.lock").open("a") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                report(f"Waiting for another process to build the {build.name} environment")
                fcntl.flock(lock_file, fcntl.LOCK_EX)
            if is_reusable(build.directory):
                return False
            report(f"Building the {build.name} environment in {build.directory}")
            shutil.rmtree(build.directory, ignore_errors=True)
            try:
                _install(build, lambda line: report(f"  {build.name}: {line}"), lock_file.fileno())
            except BaseException:
                shutil.rmtree(build.directory, ignore_errors=True)
                raise
    except (OSError, UserError, EngineFailure) as error:
        raise EngineFailure(
            f"could not build the {build.name} environment: {_describe_failure(error)}."
        ) from error
    return True


def _install(build: EnvironmentBuild, report: Callable[[str], None], lock_descriptor: int) -> None:
    # uv inherits the lock, so that it cannot outlive a killed parent and write beside a rebuild.
    descriptors = [lock_descriptor]
    create = ["venv", "--no-project", f"--python={build.python_version}", str(build.directory)]
    run_uv(create, build.root, report, None, descriptors)
    # uv keeps a compiled wheel for each value of its config settings, but ignores CMAKE_ARGS.
    settings = f"--config-settings-package={LLAMA_CPP}:cmake.args={';'.join(build.cmake_arguments)}"
    options = [settings] if build.cmake_arguments else []
    install_lock(build.python, build.lock, build.torch_backend, report, options, descriptors)
    if build.cmake_arguments:
        report("Downloading llama.cpp's converter")
        command = build_module_command(build.python, "gensweep.engines.llamacpp.converter")
        done = subprocess.run(
            command, capture_output=True, text=True, check=False, pass_fds=descriptors
        )
        if done.returncode:
            raise EngineFailure(done.stderr.strip().rpartition("\n\n")[2])
    # The interpreter is a link, so the entry is also absent once its target is uninstalled.
    entry = Entry(sizes={INTERPRETER: build.python.stat().st_size})
    write_atomically(build.directory / "entry.json", to_json(entry))


def _describe_failure(error: Exception) -> str:
    if not isinstance(error, OSError):
        return str(error).rstrip(".")
    if error.errno in DISK_FULL_ERRNOS:
        return f"the disk is full. {NO_SPACE_FIX}"
    return f"{error.filename}: {error.strerror}. Set {ROOT_VARIABLE} to a writable directory"
