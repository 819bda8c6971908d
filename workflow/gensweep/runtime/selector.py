"""Choosing the environment in which an engine exports or runs. Nothing is built here."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gensweep.core.errors import EngineFailure, UserError
from gensweep.engines import BUILT_IN, load_engine_class
from gensweep.runtime import requirements
from gensweep.runtime.builder import LLAMA_CPP, EnvironmentBuild, get_environment_root
from gensweep.runtime.installer import PYPI_BACKEND, select_torch_backend
from gensweep.runtime.interpreter import get_installed_version, list_installed_versions
from gensweep.runtime.resolver import resolve_packages
from gensweep.specs.targets import Environment
from gensweep.store.cache import compute_digest

EXPORT = "export"  # as a `purpose`; the others are kinds of device


@dataclass(frozen=True)
class EnvironmentRequest:
    """What one engine process needs."""

    engines: tuple[str, ...]  # a target's, and its draft's
    purpose: str = "cpu"
    python: str | None = None
    packages: tuple[str, ...] = ()

    @property
    def set_names(self) -> tuple[str, ...]:
        """The requirement sets. A plug-in gets torch's."""
        names = (engine if engine in BUILT_IN else "torch" for engine in self.engines)
        return requirements.remove_included_sets(
            {requirements.find_requirement_set(name, self.purpose) for name in names}
        )


@dataclass
class EnvironmentSelector:
    """Prefers an interpreter that already has the libraries, and otherwise plans a build."""

    refresh: bool = False  # resolve `packages` again
    builds: dict[Environment, EnvironmentBuild] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # of every selected environment
    _selected: dict[EnvironmentRequest, Environment] = field(default_factory=dict)

    def select(self, request: EnvironmentRequest) -> Environment:
        """The environment for `request`. If `packages` cannot be resolved, it has a `failure`."""
        if request not in self._selected:
            self._selected[request] = self._create_environment(request)
        return self._selected[request]

    def select_for_export(self, request: EnvironmentRequest) -> Environment:
        """The environment that exports for the one engine of `request`."""
        export = EnvironmentRequest(request.engines, EXPORT, request.python, request.packages)
        if not export.set_names[0].endswith(EXPORT):
            return self.select(request)
        if request.python and not _has_requirements(export):
            export = EnvironmentRequest(request.engines, EXPORT, None, request.packages)
        return self.select(export)

    def _create_environment(self, request: EnvironmentRequest) -> Environment:
        if request.packages:
            return self._plan_packages(request)
        if request.python:
            check_engines_installed(request.engines, request.python)
        if request.python or _has_requirements(request):
            return self._use_installed(request)
        lock = requirements.merge_locks(*request.set_names)
        return self._plan_build(request, requirements.get_locked_python_version(), lock)

    def _use_installed(self, request: EnvironmentRequest) -> Environment:
        names = ["python", *requirements.read_requirements(*request.set_names)]
        versions = {name: get_installed_version(name, request.python) for name in names}
        self._record_versions(request, versions)
        may_import_anything = request.python or set(request.engines) - set(BUILT_IN)
        content = list_installed_versions(request.python) if may_import_anything else versions
        return Environment(request.python, compute_digest(request.python, content))

    def _plan_packages(self, request: EnvironmentRequest) -> Environment:
        python_versions = [requirements.get_locked_python_version()]
        preferred_pins = requirements.merge_locks(*request.set_names)
        if _has_requirements(request):  # then match the interpreter that runs the other variants
            installed = dict(list_installed_versions(request.python))
            python_versions.insert(0, installed.pop("python"))
            preferred_pins = [f"{n}=={v.partition('+')[0]}" for n, v in sorted(installed.items())]
        try:
            resolved = resolve_packages(
                request.set_names, request.packages, preferred_pins, python_versions, self.refresh
            )
        except (EngineFailure, UserError) as error:
            engines = " and ".join(Path(engine).name for engine in request.engines)
            packages = ", ".join(request.packages)
            failure = f"could not resolve packages [{packages}] for {engines}: {error}"
            return Environment(key=compute_digest(failure), failure=f"{failure.rstrip('.')}.")
        return self._plan_build(request, *resolved)

    def _plan_build(
        self, request: EnvironmentRequest, python_version: str, lock: list[str]
    ) -> Environment:
        torch_version = get_installed_version("torch", request.python)
        backend = select_torch_backend(torch_version)
        if request.packages and torch_version and "+" not in torch_version:
            backend = PYPI_BACKEND  # the build that the other variants run on
        pinned = {
            requirements.get_package_name(pin): requirements.get_pinned_version(pin) for pin in lock
        }
        build = EnvironmentBuild(
            root=get_environment_root(),
            name=" ".join(["+".join(request.set_names), *request.packages]),
            python_version=python_version,
            lock=lock,
            torch_backend=backend,
            cmake_arguments=_get_cmake_arguments(request.purpose) if LLAMA_CPP in pinned else [],
        )
        packages = tuple(map(requirements.get_package_name, request.packages))
        names = [*requirements.read_requirements(*request.set_names), *packages]
        self._record_versions(request, {name: pinned.get(name) for name in names})
        environment = Environment(str(build.python), build.key, packages, is_managed=True)
        self.builds[environment] = build
        return environment

    def _record_versions(
        self, request: EnvironmentRequest, versions: dict[str, str | None]
    ) -> None:
        """A version that differs from the running interpreter's is labelled with its origin."""
        origin = request.python or ", ".join(request.packages) or "+".join(request.set_names)
        for name, version in versions.items():
            if version:
                default = self.versions.get(name) or get_installed_version(name) or version
                if default.partition("+")[0] == version.partition("+")[0]:
                    self.versions[name] = default
                else:
                    self.versions[f"{name} ({origin})"] = version


def _has_requirements(request: EnvironmentRequest) -> bool:
    return all(
        (version := get_installed_version(name, request.python))
        and requirement.specifier.contains(version, prereleases=True)
        for name, requirement in requirements.read_requirements(*request.set_names).items()
    )


def _get_cmake_arguments(purpose: str) -> list[str]:
    cuda = ["-DGGML_CUDA=ON"] if purpose == "cuda" else []
    return ["-DLLAVA_BUILD=OFF", *cuda, *shlex.split(os.environ.get("CMAKE_ARGS", ""))]


def is_engine_installed(engine: str, python: str | None) -> bool:
    """Whether the interpreter has the built-in engine's main distribution, for any device."""
    package = load_engine_class(engine).packages[0]
    return any(get_installed_version(name, python) for name in (package, f"{package}-cuda"))


def check_engines_installed(engines: Sequence[str], python: str) -> None:
    """Raise unless the interpreter that a variant names has its built-in engines."""
    for engine in engines:
        if engine in BUILT_IN and not is_engine_installed(engine, python):
            package = load_engine_class(engine).packages[0]
            raise UserError(
                f"the {engine} engine is not installed for {python} ({package} is missing). Run "
                f"`{python} -m pip install {package}`, or remove `python:`."
            )
