"""Finding a server's executable or Python, and its version."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from gensweep.core.errors import UserError

VERSION_TIMEOUT_S = 60
PRINT_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


def find_executable(name: str, installation: str) -> str:
    """The absolute path of `name` on PATH. `installation` is a sentence on how to get it."""
    if not (program := shutil.which(name)):
        raise UserError(f"{name} is not on PATH. {installation}")
    return str(Path(program).absolute())


def read_program_version(
    program: str, pattern: str, variables: dict[str, str] | None = None
) -> str:
    """The first group of `pattern` in the output of `program --version`."""
    try:
        output = subprocess.run(
            [program, "--version"],
            env=os.environ | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=VERSION_TIMEOUT_S,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        output = str(error)
    if not (match := re.search(pattern, output)):
        raise UserError(f"`{program} --version` gave no version: {output.strip()[-200:]}")
    return match[1].strip()


def read_package_version(python: str | None, package: str, *dependencies: str) -> str | None:
    """The version of `package`, or None if it or one of `dependencies` is not installed."""
    command = [python or sys.executable, "-P", "-c", PRINT_VERSIONS, package, *dependencies]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return None
    return None if result.returncode else result.stdout.split()[0]
