"""What a stage gets beside its spec, and what it returns."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from gensweep.core.formatting import escape_controls
from gensweep.core.machine import count_physical_cores
from gensweep.store.cache import is_reusable

SETTINGS = "settings.json"  # in a sweep's job directory: what jobs obey, but no result depends on
FORCED_MARKER = "forced.json"  # also there, from the start of a forced run until its results exist
planned_wirings: dict[Path, dict[str, Any]] = {}  # by manifest, in the process that planned them


def read_wiring(manifest: Path) -> dict[str, Any]:
    """A job's inputs, entries and resources. Jobs and cluster nodes read what planning wrote."""
    if manifest not in planned_wirings:
        planned_wirings[manifest] = json.loads(manifest.with_suffix(".wiring").read_bytes())
    return planned_wirings[manifest]


@dataclass(frozen=True)
class Manifest:
    """A rule's output: where the job's products are, if the plan could not know."""

    entries: list[Path] = field(default_factory=list)
    files: dict[Path, int] = field(default_factory=dict)  # path -> size
    rounds: dict[str, list[Path]] = field(default_factory=dict)  # by finalist's cell id
    failure: str | None = None  # why the job exhausted its retries

    def is_intact(self) -> bool:
        """Whether every product is still there, whole."""
        whole = (file.is_file() and file.stat().st_size == n for file, n in self.files.items())
        return not self.failure and all(whole) and all(map(is_reusable, self.entries))


@dataclass(frozen=True)
class Job:
    """What a stage may use beside its spec."""

    log: Path
    terminal: TextIO
    directory: Path  # the sweep's job files
    inputs: list[Path]  # manifests
    cpu_share: float = 1.0
    lock: int | None = None
    call_timeout_s: float = 1800
    retries_left: int = 0  # times that Snakemake would run it again, with more memory
    max_endpoint_requests: int = 0

    @property
    def threads(self) -> int:
        """Threads for untimed work."""
        return max(1, int(count_physical_cores() * self.cpu_share))

    def get_environment_failure_file(self, key: str) -> Path:
        """Where build_environment stores why it could not build the environment `key`."""
        return self.directory / "build_environment" / f"{key}.failure"

    def print_status(self, message: str) -> None:
        """Show a line to the user, and keep it in the log."""
        message = escape_controls(message)
        print(message, file=self.terminal, flush=True)
        with suppress(OSError):  # the disk is full
            print(message, file=sys.stderr, flush=True)
