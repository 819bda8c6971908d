"""The cache: directories addressed by a digest of whatever decides their content.

An entry is built beside its final path, under a lock, and renamed into it. Its entry.json lists
each file's size and a checksum, so an entry with a lost or damaged file counts as absent.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter
from pydantic_core import to_json, to_jsonable_python

from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.store.fingerprint import check_job_inputs

RECORD = "record.json"
BLOCK_BYTES = 4096
REMOVABLE_STAGES = ("export_artifact", "prepare_model", "compile_kernels")
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
DISK_FULL_FIX = "Free some space (`gensweep clean`) or set `cache_dir`, and run again"
NOT_WRITABLE_ERRNOS = (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EEXIST)

_is_discarding = ContextVar("is_discarding", default=False)


@dataclass(frozen=True)
class Entry:
    """How building an entry ended."""

    status: str = "ok"  # or "unsupported", "failed"
    reason: str | None = None
    needs_retry: bool = False  # its record says so
    sizes: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)  # of each file's first and last block

    @property
    def reusable(self) -> bool:
        """Whether the next run should keep it rather than try again."""
        return self.status != "failed" and not self.needs_retry


def compute_digest(*parts: object) -> str:
    """A short digest of data, whatever the order of its mappings."""
    text = json.dumps(parts, sort_keys=True, default=to_jsonable_python)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def make_slug(name: str) -> str:
    """A readable form of `name` that is safe in any path, shell or Snakemake pattern."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:64] or "x"


def get_entry_path(cache_dir: Path, stage: str, name: str, *parts: object) -> Path:
    """Where the entry that `parts` decide lives. Its last component is its key."""
    return cache_dir / stage / f"{make_slug(name)}-{compute_digest(name, *parts)}"


@cache
def _get_type_adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def read_json[T](path: Path, kind: type[T]) -> T:
    """The typed content of a JSON file."""
    value: T = _get_type_adapter(kind).validate_json(path.read_bytes())  # type: ignore[arg-type]
    return value


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Turns a full disk, or an unwritable directory, into what to do about it."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL_ERRNOS + NOT_WRITABLE_ERRNOS:
            raise
        fix = (
            DISK_FULL_FIX
            if error.errno in DISK_FULL_ERRNOS
            else f"Check {error.filename}, and run again"
        )
        raise UserError(f"could not write {path}: {error.strerror}. {fix}.") from None


@contextmanager
def discard_writes() -> Iterator[None]:
    """For a dry run: `write_atomically` does nothing, so planning remembers no pin or digest."""
    token = _is_discarding.set(True)
    try:
        yield
    finally:
        _is_discarding.reset(token)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` so that readers see the old content or the new, and never a part."""
    if _is_discarding.get():
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def _compute_checksum(file: Path) -> int:
    """A power cut can leave a file at its full size, with zeros for what was not yet on disk."""
    with file.open("rb", buffering=0) as stream:
        head = stream.read(BLOCK_BYTES)
        stream.seek(max(0, stream.seek(0, os.SEEK_END) - BLOCK_BYTES))
        return zlib.crc32(head + stream.read())


def read_entry(path: Path) -> Entry | None:
    """The entry at `path`, or None if it is absent or damaged."""
    try:
        entry = read_json(path / "entry.json", Entry)
        is_intact = all((path / name).stat().st_size == size for name, size in entry.sizes.items())
        is_intact &= all(
            _compute_checksum(path / name) == crc for name, crc in entry.checksums.items()
        )
    except (OSError, ValueError):
        return None
    return entry if is_intact else None


def invalidate_entry(path: Path) -> None:
    """Make the entry count as absent."""
    (path / "entry.json").unlink(missing_ok=True)


def is_reusable(path: Path) -> bool:
    """Whether `path` is a whole entry that need not be built again."""
    entry = read_entry(path)
    return entry is not None and entry.reusable


def read_record[T](path: Path, kind: type[T]) -> T:
    """An entry's record. Raises what stopped the entry, if something did."""
    entry = read_entry(path)
    if entry is None:
        raise EngineFailure(f"{path} is missing or damaged. Run the sweep again to redo it.")
    if entry.status != "ok":
        raise (Unsupported if entry.status == "unsupported" else EngineFailure)(entry.reason)
    try:
        return read_json(path / RECORD, kind)
    except ValueError:
        invalidate_entry(path)
        raise EngineFailure(f"{path} is damaged. Run the sweep again to redo it.") from None


def select_attempt(path: Path, since_ns: int = 0) -> Path:
    """Measurements are numbered and never replaced: the latest if it is good and was made after
    `since_ns`, and else the next."""
    names = os.listdir(path) if path.is_dir() else []  # noqa: PTH208
    latest = max((int(name) for name in names if name.isdigit()), default=0)
    entry = path / str(latest)
    keep = is_reusable(entry) and (entry / "entry.json").stat().st_mtime_ns > since_ns
    return entry if keep else path / str(latest + 1)


def create_entry_lock(path: Path) -> FileLock:
    """The lock under which an entry is built or removed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f"{path.name}.lock"))


def build_entry(path: Path, make: Callable[[Path], object], retry: bool = True) -> Entry:
    """The entry at `path`. If need be, `make` fills a directory and returns the entry's record.

    An engine's refusal or failure is stored, so that later stages can report it against their
    cells. Without `retry`, such an entry stands.
    """
    with translate_write_errors(path), create_entry_lock(path):
        entry = read_entry(path)
        if entry and (entry.reusable or not retry):
            return entry
        directory = path.with_name(f"{path.name}.building")
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        try:
            entry = _fill_entry(directory, make)
            check_job_inputs()
            shutil.rmtree(path, ignore_errors=True)
            directory.rename(path)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
        return entry


def _fill_entry(directory: Path, make: Callable[[Path], object]) -> Entry:
    try:
        record = make(directory)
        (directory / RECORD).write_bytes(to_json(record))
        entry = Entry(needs_retry=getattr(record, "needs_retry", False))
    except (Unsupported, EngineFailure) as error:
        shutil.rmtree(directory)
        directory.mkdir()
        entry = Entry("unsupported" if isinstance(error, Unsupported) else "failed", str(error))
    files = {str(f.relative_to(directory)): f for f in directory.rglob("*") if f.is_file()}
    sizes = {name: file.stat().st_size for name, file in files.items()}
    entry = replace(
        entry, sizes=sizes, checksums={n: _compute_checksum(f) for n, f in files.items()}
    )
    (directory / "entry.json").write_bytes(to_json(entry))
    return entry
