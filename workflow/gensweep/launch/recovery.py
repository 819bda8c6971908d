"""Reporting a sweep whose cluster jobs exhausted their retries.

Snakemake runs nothing downstream of a failed job. So each failure is stored as its job's result,
and Snakemake starts again on the same plan. The next run retries those jobs.
"""

import logging
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from pydantic_core import to_json

from gensweep.core.errors import EngineFailure
from gensweep.launch.console import INTERRUPTED_PREFIX, describe_cluster_failure
from gensweep.specs.job import Manifest, read_wiring
from gensweep.store.cache import build_entry, write_atomically

TARGET_VARIABLE = "GENSWEEP_RESUMED_TARGET"
STORED_VARIABLE = "GENSWEEP_STORED_FAILURES"
# A failure of these costs only some cells. Any other stage's leaves nothing to report.
RECOVERABLE_STAGES = (
    "export_artifact",
    "measure_speed",
    "measure_quality",
    "check_outputs",
    "score_records",
    "confirm_winners",
)


@dataclass
class FailureCollector:
    """A logging filter that keeps every record, and notes each job's latest failure."""

    causes: dict[Path, str] = field(default_factory=dict)  # by manifest
    is_interrupted: bool = False

    def filter(self, record: logging.LogRecord) -> bool:
        fields = vars(record)
        self.is_interrupted |= str(record.msg).startswith(INTERRUPTED_PREFIX)
        if getattr(fields.get("event"), "name", None) == "JOB_ERROR":
            cause = describe_cluster_failure(fields) if fields["rule_msg"] else ""
            self.causes[Path(fields["output"][0].split()[0])] = cause
        return True

    def resume_workflow(self, target: Path) -> None:
        """Replace this process by one that makes `target`, if every failure can be stored."""
        failed = {file: cause for file, cause in self.causes.items() if not file.exists()}
        stages = {manifest.parent.name for manifest in failed}
        if self.is_interrupted or not stages or not stages <= set(RECOVERABLE_STAGES):
            return
        stored = os.environ.get(STORED_VARIABLE, "").split()
        if not set(stored).isdisjoint(map(str, failed)):  # a profile forces it on every restart
            return
        os.environ[STORED_VARIABLE] = " ".join([*stored, *map(str, failed)])
        for manifest, cause in failed.items():
            _store_failure(manifest, cause)
        arguments = [one for one in sys.orig_argv[1:] if one not in ("-F", "--forceall")]
        command = [sys.executable, *arguments, "--forcerun"]  # with no value, it forces nothing
        os.execve(command[0], command, {**os.environ, TARGET_VARIABLE: str(target)})


def _store_failure(manifest: Path, cause: str) -> None:
    def raise_failure(_: Path) -> None:
        raise EngineFailure(cause)

    for entry in read_wiring(manifest)["entries"]:
        build_entry(Path(entry), raise_failure, retry=False)
    write_atomically(manifest, to_json(Manifest(failure=cause)))
