"""What an interpreter has installed, and running gensweep's code in another interpreter."""

import json
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

from gensweep.core.errors import UserError
from gensweep.core.paths import PACKAGE

LIST_VERSIONS = """
import json, sys
sys.path[:] = [entry for entry in sys.path if entry]
from importlib.metadata import distributions
versions = {d.metadata["Name"]: d.version for d in list(distributions())[::-1] if d.metadata}
print(json.dumps({**versions, "python": "%d.%d" % sys.version_info[:2]}))
"""
# Loads this package by path: another interpreter must not see the libraries installed beside it.
RUN_MODULE = """
import importlib.util, runpy, sys
sys.path[:] = [entry for entry in sys.path if entry]
spec = importlib.util.spec_from_file_location("gensweep", sys.argv.pop(1))
sys.modules["gensweep"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["gensweep"])
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


def build_module_command(python: str | Path | None, module: str) -> list[str]:
    """The equivalent of `python -m module`, for an interpreter that lacks gensweep."""
    return [str(python or sys.executable), "-c", RUN_MODULE, str(PACKAGE / "__init__.py"), module]


@cache
def list_installed_versions(python: str | None) -> dict[str, str]:
    """Every distribution's version by normalized name, and the interpreter's under "python"."""
    command = [python or sys.executable, "-c", LIST_VERSIONS]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"{python} is not a working Python: {done.stderr.strip()[-200:]}")
    return {canonicalize_name(name): version for name, version in json.loads(done.stdout).items()}


@cache
def get_installed_version(package: str, python: str | None = None) -> str | None:
    """The version of `package`, or None. With `python` None, for the running interpreter."""
    if python:
        return list_installed_versions(python).get(canonicalize_name(package))
    if package == "python":
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
