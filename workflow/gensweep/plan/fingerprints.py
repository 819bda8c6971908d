"""Digests of what lies outside the config: local files and plug-ins."""

import json
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from gensweep.core.errors import UserError
from gensweep.store.cache import compute_digest, write_atomically
from gensweep.store.code_digest import digest_files, find_imported_files
from gensweep.store.fingerprint import FileFingerprint, compute_sha256, read_stamp

# The user's files that have been digested, by the path through which a job's spec reaches them.
fingerprints_by_root: dict[Path, dict[Path, FileFingerprint]] = defaultdict(dict)


class FileDigests:
    """Content digests, remembered by size and times so that an unchanged file is read once."""

    def __init__(self, cache_dir: Path) -> None:
        self.file = cache_dir / "digests.json"
        self.known: dict[str, list[int | str]] = {}
        with suppress(OSError, ValueError):
            self.known = json.loads(self.file.read_bytes())
        self.changed = False

    def digest_path(self, path: Path, within: Path | None = None) -> str:
        """The digest of a file's content, or of a directory's names and contents."""
        within = within or path
        if path.is_dir():
            visible = (item for item in path.iterdir() if not item.name.startswith((".", "__")))
            return compute_digest({item.name: self.digest_path(item, within) for item in visible})
        try:
            now = read_stamp(path)
            if self.known.get(str(path), [])[:3] != now:
                self.known[str(path)] = [*now, compute_sha256(path)]
                self.changed = True
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}.") from None
        content = str(self.known[str(path)][3])
        fingerprints_by_root[within][path] = FileFingerprint(str(path), now, content)
        return content

    def save(self) -> None:
        """Remember new digests for the next run."""
        if self.changed:
            write_atomically(self.file, json.dumps(self.known).encode())


@cache
def digest_plugin(file: Path) -> str:
    """The digest of a plug-in, with the modules and packages beside it that it imports."""
    found = find_imported_files([file], file.parent)
    # A user's package may import its parts by name.
    packages = {one.parent for one in found if one.parent != file.parent}
    found = found.union(*(package.rglob("*.py") for package in packages))
    fingerprints_by_root[file] |= {
        one: FileFingerprint(str(one), read_stamp(one), compute_sha256(one)) for one in found
    }
    return digest_files(found)
