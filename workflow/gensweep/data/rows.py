"""A row: one record of a file, as named values that no layout has interpreted yet."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from gensweep.data.json_values import format_json

Row = dict[str, Any]

REPEATED = object()  # the value of a name that a row has twice
MAX_COLUMN_CHARS = 32_000  # a spreadsheet's cell holds 32,767


class _NamedRow(Row):
    """A row that also has its fields under the file's own spelling."""

    pairs: list[tuple[str, Any]]


class SkippedRecord(Exception):
    """A record gives no prompt. The message is the reason under which it is counted."""


class LayoutMismatch(Exception):
    """The dataset's settings do not fit its records. Sampling adds the file's name."""


@lru_cache(maxsize=4096)
def normalize_field_name(spelling: str) -> str:
    """The form in which names are compared: ` DB Id`, `dbId` and `db_id` are one field."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", spelling)
    return re.sub(r"[\s_-]+", "_", words.strip().casefold())


def build_row(pairs: Iterable[tuple[str, Any]]) -> Row:
    row = _NamedRow()
    row.pairs = list(pairs)
    for spelling, value in row.pairs:
        name = normalize_field_name(spelling)
        row[name] = REPEATED if name in row else value
    return row


def format_columns(row: Row) -> dict[str, str]:
    """The row's fields as text, under the file's own names. A repeated name gets a number."""
    columns: dict[str, str] = {}
    for spelling, value in row.pairs if isinstance(row, _NamedRow) else row.items():
        text = convert_to_text(value)
        if text is None and not isinstance(value, float | None):
            with suppress(RecursionError):
                text = format_json(value) if isinstance(value, list | dict) else str(value)
        name = _replace_surrogates(spelling)
        name += f" ({len(columns) + 1})" * (name in columns)
        columns[name] = _replace_surrogates((text or "")[:MAX_COLUMN_CHARS])
    return columns


def _replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()


def convert_to_row(value: Any) -> Row:
    """An object's fields. Any other value is taken for the prompt itself."""
    return build_row(value.items()) if isinstance(value, dict) else {"prompt": value}


def convert_arrow_row(values: dict[str, Any]) -> Row:
    """Arrow gives each nested object the keys of all the others, as nulls. They are removed."""
    return build_row((name, _remove_nulls(value)) for name, value in values.items())


def _remove_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    return [_remove_nulls(item) for item in value] if isinstance(value, list) else value


def get_field(row: Row, name: str) -> Any:
    """A field's value, or None. Dots reach into objects and lists: `answers.text.0`."""
    value = row.get(name)
    if value is REPEATED:
        raise LayoutMismatch(f"two fields are named {name!r}. Rename or remove one.")
    if value is not None or "." not in name:
        return value
    outer, inner = name.split(".", 1)
    value = get_field(row, outer)
    if isinstance(value, list):
        return get_field({str(index): item for index, item in enumerate(value)}, inner)
    return get_field(build_row(value.items()), inner) if isinstance(value, dict) else None


def convert_to_text(value: Any) -> str | None:
    """A scalar as text; None for a missing value, a list or an object."""
    if isinstance(value, str):
        return str(value)  # a JsonNumber becomes plain text
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isnan(value):
        return None
    return str(value) if isinstance(value, int | float | Decimal) else None
