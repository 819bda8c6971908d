"""The user's files as planning saw them. A job that read a later edit would store its results
under the old content's key, so jobs check before they read and before they store."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from gensweep.core.errors import UserError


def read_stamp(path: Path) -> list[int]:
    """What changes whenever a file's content does."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def compute_sha256(path: Path) -> str:
    """The digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class FileFingerprint:
    """A file at the time of planning."""

    path: str
    stamp: list[int]
    sha256: str

    def check(self) -> None:
        """Raises if the content is no longer what was planned."""
        file = Path(self.path)
        if not file.is_file() or (
            read_stamp(file) != self.stamp and compute_sha256(file) != self.sha256
        ):
            raise UserError(f"{file} changed while the sweep ran. Run it again.")


job_inputs: list[FileFingerprint] = []  # of the one job that this process runs


def check_job_inputs() -> None:
    """Raises if a file of the user's that this job may read has changed since planning."""
    for file in job_inputs:
        file.check()
