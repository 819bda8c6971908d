"""Reads a JSON text one value at a time, so that memory does not grow with the file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from gensweep.core.errors import UserError
from gensweep.data.formats.text import MAX_RECORD_CHARS, create_size_error
from gensweep.data.json_values import DECODER, MAX_DEPTH

_CHUNK_CHARS = 65_536
_LOOKAHEAD_CHARS = 16  # longer than any literal or escape that a chunk's end can split
_WHITESPACE = re.compile(r"[\s\ufeff]*")  # concatenated files have a byte-order mark each


class JsonScanner:
    """A position in a JSON text. The standard decoder parses each value that is read whole."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path = path
        self._stream = stream
        self._buffer = ""
        self._index = 0
        self._discarded_chars = 0
        self._discarded_lines = 0

    @property
    def offset(self) -> int:
        return self._discarded_chars + self._index

    @property
    def location(self) -> str:
        line = self._discarded_lines + self._buffer.count("\n", 0, self._index) + 1
        return f"{self.path}, line {line}"

    def peek_char(self) -> str:
        """The next character that is not whitespace, or "" at the end of the text."""
        while True:
            if match := _WHITESPACE.match(self._buffer, self._index):
                self._index = match.end()
            if self._index < len(self._buffer) or not self._extend_buffer():
                return self._buffer[self._index : self._index + 1]

    def read_value(self, max_chars: int = MAX_RECORD_CHARS) -> Any:
        self.peek_char()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._index)
            except RecursionError:
                raise self.create_depth_error() from None
            except json.JSONDecodeError as error:
                end = len(self._buffer) if error.msg.startswith("Unterminated") else error.pos
                if not self._should_retry(end, max_chars):
                    raise self._create_syntax_error(error.msg, end) from None
            else:
                if not self._should_retry(end, max_chars):
                    self._check_depth(value, end)
                    self._index = end
                    return value

    def iterate_items(self) -> Iterator[Any]:
        """The items of the array at the position."""
        return (self.read_value() for _ in self._iterate_members("[]"))

    def iterate_keys(self) -> Iterator[str]:
        """The keys of the object at the position. The caller reads each key's value."""
        for _ in self._iterate_members("{}"):
            if self.peek_char() != '"':
                raise self._create_syntax_error("Expecting a key in double quotes", self._index)
            key = self.read_value()
            self._consume_char(":")
            yield key

    def create_depth_error(self) -> UserError:
        return UserError(
            f"{self.location}: a value is nested deeper than the limit of {MAX_DEPTH} levels. "
            "Flatten or remove it."
        )

    def _iterate_members(self, brackets: str) -> Iterator[None]:
        self._consume_char(brackets[0])
        if self.peek_char() != brackets[1]:
            yield
            while self.peek_char() == ",":
                self._index += 1
                yield
        self._consume_char(brackets[1])

    def _consume_char(self, expected: str) -> None:
        if self.peek_char() != expected:
            raise self._create_syntax_error(f"Expecting {expected!r}", self._index)
        self._index += 1

    def _extend_buffer(self) -> bool:
        """Doubles the unread text, which keeps the repeated parsing of a long value linear."""
        text = self._stream.read(max(_CHUNK_CHARS, len(self._buffer) - self._index))
        if text:
            self._discarded_chars += self._index
            self._discarded_lines += self._buffer.count("\n", 0, self._index)
            self._buffer, self._index = self._buffer[self._index :] + text, 0
        return bool(text)

    def _should_retry(self, end: int, max_chars: int) -> bool:
        """Whether parsing stopped at the buffer's end, and the buffer now holds more text."""
        if end - self._index > max_chars:
            raise create_size_error(self.location, max_chars)
        return end + _LOOKAHEAD_CHARS > len(self._buffer) and self._extend_buffer()

    def _check_depth(self, value: Any, end: int) -> None:
        if sum(self._buffer.count(bracket, self._index, end) for bracket in "[{") <= MAX_DEPTH:
            return
        level = [value]
        for _ in range(MAX_DEPTH):
            containers = (one for one in level if isinstance(one, dict | list))
            level = [
                child
                for one in containers
                for child in (one.values() if isinstance(one, dict) else one)
            ]
        if level:
            raise self.create_depth_error()

    def _create_syntax_error(self, cause: str, index: int) -> UserError:
        if index >= len(self._buffer):
            return UserError(
                f"{self.location}: not valid JSON: the record is cut short, or a quote or bracket "
                "is not closed. Save or download the file again."
            )
        excerpt = self._buffer[max(0, index - 20) : index + 20]
        return UserError(
            f"{self.location}: not valid JSON: {cause}, near {excerpt!r}. "
            "JSON allows no comments, trailing commas or single quotes."
        )
