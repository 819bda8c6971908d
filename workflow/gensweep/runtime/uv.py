"""Running uv, and translating its failures. `make install` imports this before any library."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from gensweep.core.errors import EngineFailure

PROGRESS_PREFIXES = ("Downloading ", "Building ", "Installed ")
NO_SPACE_FIX = (
    "Free some space (`uv cache clean`), or set GENSWEEP_ENVIRONMENTS and UV_CACHE_DIR to "
    "directories on another disk"
)
NETWORK_FIX = (
    "Check the network and UV_DEFAULT_INDEX, or run `gensweep install` on a machine that "
    "reaches the index and shares this home directory"
)
NETWORK_PATTERN = r"Failed to fetch|error sending request|[Nn]etwork (connectivity )?(is|was) dis"
MAX_DETAIL_LENGTH = 300


class ResolutionFailure(EngineFailure):
    """No set of releases satisfies the requirements."""


def find_uv() -> str:
    """The uv that was installed with gensweep, or else the one on PATH."""
    with suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        return str(find_uv_bin())
    if program := shutil.which("uv"):
        return program
    raise EngineFailure(f"uv is missing. Run `{sys.executable} -m pip install uv`")


def run_uv(
    arguments: Sequence[str | Path],
    working_directory: Path,
    report_progress: Callable[[str], None] = lambda _: None,
    variables: Mapping[str, str] | None = None,
    inherited_descriptors: Sequence[int] = (),
) -> None:
    """Run uv. A failure raises `EngineFailure` with the cause and the fix."""
    defaults = {"UV_SYSTEM_CERTS": "1"}
    if index_url := os.environ.get("PIP_INDEX_URL"):
        defaults["UV_DEFAULT_INDEX"] = index_url
    # The caller chooses torch's index, with a fallback that this variable would disable.
    inherited = {name: value for name, value in os.environ.items() if name != "UV_TORCH_BACKEND"}
    lines = []
    with subprocess.Popen(
        [find_uv(), "--color=never", "--no-progress", *map(str, arguments)],
        cwd=working_directory,
        env={**defaults, **inherited, **(variables or {})},
        pass_fds=inherited_descriptors,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        assert process.stderr
        try:
            for line in process.stderr:
                lines.append(line)
                if line.lstrip().startswith(PROGRESS_PREFIXES):
                    report_progress(line.strip())
        except BaseException:
            process.kill()
            raise
    if process.returncode:
        raise translate_failure("".join(lines))


def translate_failure(output: str) -> EngineFailure:
    """A short error for uv's `output`, which is kept as a note for the log."""
    text = " ".join(output[max(0, output.find("error: ")) :].split())
    text = re.sub(r"://[^/\s@]+@", "://", text)  # an index URL may hold credentials
    detail = text.partition("cause: ")[2] or text.removeprefix("error: ")
    detail = detail.partition(" hint: ")[0][:MAX_DETAIL_LENGTH].rstrip(". ")
    if re.search("No space left|quota exceeded|File too large", text):
        error = EngineFailure(f"the disk is full. {NO_SPACE_FIX}")
    elif re.search("No interpreter found|python-build-standalone|No download found", text):
        found = re.search(r"(?:Python |cpython-)(\d+\.\d+)", text)
        version = found[1] if found else ""
        error = EngineFailure(
            f"Python {version} is not installed, and uv cannot download it. Install "
            f"python{version} with your package manager, or run `uv python install {version}`"
        )
    elif re.search(NETWORK_PATTERN, text):
        error = EngineFailure(f"the package index is unreachable. {NETWORK_FIX}")
    elif "No solution found" in text:
        error = ResolutionFailure(detail)
    elif failed := re.search(r"Failed to (?:download and )?build `([^`]+)`", text):
        error = EngineFailure(
            f"{failed[1]} failed to compile. Install a C++ compiler (g++ or clang++), check "
            "CMAKE_ARGS, or choose a release that has a wheel"
        )
    else:
        error = EngineFailure(f"uv failed: {detail or 'it was killed'}")
    error.add_note(text)
    return error
