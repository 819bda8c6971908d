"""JSON and JSON Lines: records one after another, in a list, or in a list under some key."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gensweep.core.errors import UserError, suggest_choice
from gensweep.data.field_names import LIST_FIELDS, PROMPT_FIELDS, TOOL_FIELDS
from gensweep.data.formats.json_scanner import JsonScanner
from gensweep.data.formats.text import MAX_RECORD_CHARS, open_text
from gensweep.data.json_values import MAX_DEPTH
from gensweep.data.rows import Row, build_row, convert_to_row, normalize_field_name

SURVEYED_CHARS = 1_000_000  # how much of a file is searched for other lists than the first
MAX_DOCUMENT_CHARS = 100_000_000  # a table that is stored as one object is read whole
_USUAL_KEYS = {"data", "examples", "items", "prompts", "questions", "records", "rows"}


def _find_lists(
    scanner: JsonScanner, keys: tuple[str, ...] = (), max_offset: int | None = None
) -> Iterator[tuple[str, Iterator[Any]]]:
    """Each outermost list of the value at the position: its dotted key, and its items."""
    if len(keys) > MAX_DEPTH:
        raise scanner.create_depth_error()
    if scanner.peek_char() == "[":
        items = scanner.iterate_items()
        yield ".".join(keys), items
        for _ in items:  # those that the caller did not read
            if max_offset and scanner.offset > max_offset:
                return
    elif scanner.peek_char() == "{":
        for key in scanner.iterate_keys():
            yield from _find_lists(scanner, (*keys, key), max_offset)
            if max_offset and scanner.offset > max_offset:
                return
    else:
        scanner.read_value()


def find_records_key(path: Path, requested_fields: set[str]) -> str | None:
    """The dotted key of the list of records, if the file is one object that holds such a list."""
    own_fields = {*requested_fields, *PROMPT_FIELDS, *TOOL_FIELDS}  # parts of a single record
    with open_text(path) as stream:
        scanner = JsonScanner(path, stream)
        if scanner.peek_char() != "{":
            return None
        first_items = {
            key: item
            for key, items in _find_lists(scanner, max_offset=SURVEYED_CHARS)
            if normalize_field_name(key) not in own_fields
            for item in islice(items, 1)
        }
        if scanner.offset <= SURVEYED_CHARS and scanner.peek_char():
            return None
    usual = [key for key in first_items if normalize_field_name(key.split(".")[-1]) in _USUAL_KEYS]
    candidates = usual or [
        key
        for key, item in first_items.items()
        if isinstance(item, dict) and normalize_field_name(key.split(".")[-1]) not in LIST_FIELDS
    ]
    if len(candidates) > 1:
        raise UserError(
            f"{path} has several lists that could hold the records: {', '.join(candidates[:20])}. "
            "Choose one with `records:`."
        )
    return candidates[0] if candidates else None


def read_nested_rows(path: Path, key: str) -> Iterator[Row]:
    """The records of the list under the dotted `key`."""
    list_keys = set()
    with open_text(path) as stream:
        scanner = JsonScanner(path, stream)
        while scanner.peek_char():
            for list_key, items in _find_lists(scanner):
                list_keys.add(list_key)
                if list_key == key:
                    yield from map(convert_to_row, items)
    if key not in list_keys:
        choices = suggest_choice(key, sorted(filter(None, list_keys))[:40])
        raise UserError(f"{path} has no list of records under {key!r}. {choices}")


def read_top_level_rows(
    path: Path, requested_fields: set[str], is_json_lines: bool
) -> Iterator[Row]:
    """The records of each top-level value: a list, a table as one object, or a single record."""
    with open_text(path) as stream:
        scanner = JsonScanner(path, stream)
        is_first = True
        while char := scanner.peek_char():
            if char == "[":
                yield from _read_list_rows(scanner, requested_fields)
            else:
                is_document = is_first and not is_json_lines
                value = scanner.read_value(MAX_DOCUMENT_CHARS if is_document else MAX_RECORD_CHARS)
                if is_first and isinstance(value, dict) and not scanner.peek_char():
                    yield from _split_table(value, requested_fields)
                else:
                    yield convert_to_row(value)
            is_first = False


def _read_list_rows(scanner: JsonScanner, requested_fields: set[str]) -> Iterator[Row]:
    """A list of turns is one conversation. Any other list holds records."""
    items = scanner.iterate_items()
    for first in islice(items, 1):
        fields = convert_to_row(first).keys()
        if fields & {"role", "from"} and not fields & requested_fields:
            yield convert_to_row([first, *items])
            return
        yield from map(convert_to_row, chain([first], items))
        if not isinstance(first, dict) and scanner.peek_char():
            raise UserError(
                f"{scanner.location}: the file holds several lists, whose items could be prompts "
                'or fields. Write each record as an object, such as {"prompt": "..."}.'
            )


def _split_table(table: dict[str, Any], requested_fields: set[str]) -> Iterator[Row]:
    """The rows of an object of columns, as pandas writes, or of an object of records by id."""
    if all(
        isinstance(value, dict) and requested_fields & convert_to_row(value).keys()
        for value in table.values()
    ):
        return map(convert_to_row, table.values())
    columns = {
        name: dict(enumerate(value)) if isinstance(value, list) else value
        for name, value in table.items()
        if isinstance(value, dict | list) and not _is_turn_list(name, value)
    }
    if len(columns) < len(table) or not requested_fields & convert_to_row(table).keys():
        return iter([convert_to_row(table)])
    indexes = dict.fromkeys(index for column in columns.values() for index in column)
    return (
        build_row((name, column.get(index)) for name, column in columns.items())
        for index in indexes
    )


def _is_turn_list(name: str, value: Any) -> bool:
    """Whether a field's list is one record's conversation, and not a column."""
    if not isinstance(value, list) or not value:
        return False
    is_turns_field = normalize_field_name(name) == "turns" and not isinstance(value[0], list)
    return is_turns_field or isinstance(value[0], dict)
