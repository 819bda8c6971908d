"""Resolving a variant's `packages` to a lock. The result is stored, so it is resolved only once."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement

from gensweep.core.errors import EngineFailure
from gensweep.runtime.builder import get_environment_root
from gensweep.runtime.installer import read_pins
from gensweep.runtime.requirements import get_package_name, read_requirements
from gensweep.runtime.uv import ResolutionFailure, run_uv
from gensweep.store.cache import compute_digest, write_atomically


def resolve_packages(
    set_names: Sequence[str],
    packages: Sequence[str],
    preferred_pins: Sequence[str],
    python_versions: Sequence[str],
    refresh: bool,
) -> tuple[str, list[str]]:
    """The first of `python_versions` that has a solution, and its lock.

    `packages` replace the sets' own bounds. Everything else stays at `preferred_pins` unless
    `packages` conflict with them, so that two variants differ in as little as possible.
    """
    replaced = set(map(_parse_package_name, packages))
    base = [str(r) for name, r in read_requirements(*set_names).items() if name not in replaced]
    requirements = [*base, *packages]
    directory = get_environment_root() / "locks"
    key = compute_digest(requirements, preferred_pins)
    files = {version: directory / f"{key}-{version}.lock" for version in python_versions}
    for version, file in files.items():
        if file.exists() and not refresh:
            return version, read_pins(file)
    for version, file in files.items():
        try:
            lock = _compile_lock(requirements, preferred_pins, version)
        except ResolutionFailure as failure:
            cause = str(failure)
            continue
        write_atomically(file, "\n".join(lock).encode())
        return version, lock
    raise EngineFailure(f"{cause}. Correct the name or the version")


def _parse_package_name(package: str) -> str:
    try:
        url = Requirement(package).url
    except InvalidRequirement:
        raise EngineFailure(
            f"{package!r} is not a requirement. Write it as in transformers==5.15.1"
        ) from None
    if url and not url.startswith(("https://", "http://", "git+")):
        raise EngineFailure(
            f"{package!r} is a local path, whose edits would not be noticed. Install it in a "
            "virtual environment, and name that with `python:`"
        )
    return get_package_name(package)


def _compile_lock(
    requirements: Sequence[str], preferred_pins: Sequence[str], python_version: str
) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        input_file, output_file = Path(scratch, "packages.in"), Path(scratch, "packages.lock")
        input_file.write_text("\n".join(requirements))
        output_file.write_text("\n".join(preferred_pins))  # uv keeps the pins in its output file
        command = ["pip", "compile", f"--python-version={python_version}", "--no-annotate"]
        run_uv([*command, input_file, "-o", output_file], Path(scratch))
        return read_pins(output_file)
