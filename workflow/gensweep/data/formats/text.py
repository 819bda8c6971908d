"""Text from a file that may be gzipped, and plain text files as prompts."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import BufferedIOBase, TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import TextIO

from gensweep.core.errors import UserError
from gensweep.data.rows import Row

# About a million tokens: past any model's context, and little enough to hold in memory.
MAX_RECORD_CHARS = 4_000_000

_CHUNK_BYTES = 2**18
_MAX_SCANNED_CHUNKS = 256
_READABLE_ENCODINGS = ("utf-8-sig", "utf-16", "cp1252")
# Candidates that match non-Latin text, which must be refused rather than read as cp1252.
_OTHER_ENCODINGS = ("utf-8", "cp1251", "gb18030")


def create_size_error(where: object, max_chars: int = MAX_RECORD_CHARS) -> UserError:
    return UserError(
        f"{where}: a record is longer than the limit of {max_chars:,} characters. "
        "Shorten or remove it."
    )


def _detect_encoding(stream: BufferedIOBase) -> str:
    """The detector sees the first chunk that is not ASCII, since ASCII fits every candidate."""
    import chardet

    chunks = islice(iter(partial(stream.read, _CHUNK_BYTES), b""), _MAX_SCANNED_CHUNKS)
    sample = next((chunk + stream.read(4) for chunk in chunks if not chunk.isascii()), b"")
    stream.seek(0)
    encoding = chardet.detect(
        sample,
        max_bytes=2 * _CHUNK_BYTES,
        include_encodings=_READABLE_ENCODINGS + _OTHER_ENCODINGS,
        compat_names=False,
    )["encoding"]
    return encoding if encoding in _READABLE_ENCODINGS else "utf-8"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text without its byte-order mark, every line ending read as `\\n`."""
    try:
        with (
            gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream,
            TextIOWrapper(stream, _detect_encoding(stream)) as text,
        ):
            yield text
    except UnicodeError as error:
        raise UserError(
            f"{path} is not UTF-8, UTF-16 or Windows-1252 text ({error}). Save it as UTF-8."
        ) from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {error}") from error


def _check_text(text: str, where: object) -> str:
    if len(text) > MAX_RECORD_CHARS:
        raise create_size_error(where)
    if "\0" in text:
        raise UserError(f"{where} has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    return text


def read_lines(path: Path) -> Iterator[str]:
    """The file's lines with their endings, never holding more than one record's worth."""
    with open_text(path) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARS + 1), ""), 1):
            yield _check_text(line, f"{path}, line {number}")


def read_line_rows(path: Path) -> Iterator[Row]:
    return ({"prompt": line.rstrip()} for line in read_lines(path) if line.strip())


def read_text(path: Path, where: str) -> str:
    """The whole of a file that is at most one record long. `where` opens each error."""
    with open_text(path) as stream:
        return _check_text(stream.read(MAX_RECORD_CHARS + 1), where)


def read_whole_file_rows(path: Path) -> Iterator[Row]:
    """One prompt that keeps its last newline, since a code model continues from there."""
    yield {"prompt": read_text(path, f"{path}, read as one prompt without `per_line: true`")}
