"""Finding a table's header, and naming its cells, whether it comes from text or a workbook."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median_high

from gensweep.core.errors import UserError
from gensweep.data.field_names import KNOWN_FIELDS, PROMPT_FIELDS
from gensweep.data.rows import Row, build_row, normalize_field_name

HEADER_SEARCH_ROWS = 20
_DATA_CELL = re.compile(r"[-+]?[\d.,]+|.{60,}", re.DOTALL)  # a number or a long text


@dataclass(frozen=True)
class TableRow:
    line: int  # where it starts, from 1
    cells: list[str]
    delimiter: str = ""

    @property
    def names(self) -> list[str]:
        """The cells that are not blank."""
        return [cell.strip() for cell in self.cells if cell.strip()]

    def count_matches(self, fields: Iterable[str]) -> int:
        return len({normalize_field_name(name[:200]) for name in self.names}.intersection(fields))


class MissingHeader(UserError):
    """No row of a table's start names a requested column."""


def find_header(location: str, heads: list[list[TableRow]], requested_fields: set[str]) -> TableRow:
    """The row that names a requested column. `heads` has the first rows under each delimiter."""
    known_fields = KNOWN_FIELDS | requested_fields
    candidates = [
        (row, head[index + 1 :])
        for head in heads
        for index, row in enumerate(head)
        if row.count_matches(known_fields) and _is_below_title(row, head[:index])
    ]
    candidates.sort(key=lambda pair: (pair[0].line, -pair[0].count_matches(known_fields)))
    matching = [pair for pair in candidates if pair[0].count_matches(requested_fields)]
    if not matching:
        raise _create_column_error(location, _guess_column_names(heads), requested_fields)
    header, body = matching[0]
    # A title or a row of group names can hold a column's name too. The header is then wider.
    for row, rows_below in candidates:
        is_single_cell = len(header.names) == 1
        is_adjacent = not any(above.names for above in body if above.line < row.line)
        if not (
            row.line > header.line
            and len(row.names) > len(header.names)
            and (is_adjacent or is_single_cell)
            and _is_header_like(row, rows_below)
        ):
            continue
        is_title = is_single_cell and not body[0].names
        if is_title or row.count_matches(known_fields) > header.count_matches(known_fields):
            header, body = row, rows_below
        elif row.count_matches(requested_fields):
            raise UserError(
                f"{location}: rows {header.line} and {row.line} could both be the header. "
                f"Remove the rows above the header or, if row {row.line} is one prompt, put "
                "double quotes around it."
            )
    if not header.count_matches(requested_fields):
        raise _create_column_error(location, header.names, requested_fields)
    return header


def _is_below_title(row: TableRow, rows_above: list[TableRow]) -> bool:
    """False where `row` is really a row of data with a cell such as `question`."""
    widths = [len(above.names) for above in rows_above]
    return not widths or widths[-1] == 0 or max(widths) < max(2, len(row.names))


def _is_header_like(row: TableRow, rows_below: list[TableRow]) -> bool:
    first_record = next((below for below in rows_below if below.names), None)
    return (
        first_record is not None
        and len(first_record.cells) > 1
        and not any(map(_DATA_CELL.fullmatch, row.names))
    )


def _guess_column_names(heads: list[list[TableRow]]) -> list[str]:
    """The first full row, under the delimiter that gives the most columns."""

    def count_columns(head: list[TableRow]) -> int:
        return median_high([len(row.names) for row in head if row.names] or [1])

    head = max(heads, key=count_columns)
    return next((row.names for row in head if len(row.names) >= count_columns(head)), [])


def _create_column_error(
    location: str, names: list[str], requested_fields: set[str]
) -> MissingHeader:
    if not names:
        return MissingHeader(f"{location}: it holds no records.")
    expected = "a usual name for a prompt"
    if requested_fields != set(PROMPT_FIELDS):
        expected = f"the name {' or '.join(map(repr, sorted(requested_fields)))}"
    return MissingHeader(
        f"{location} has no column with {expected}. Name the column with `field:`; the columns "
        f"are {', '.join(repr(name[:60]) for name in names[:40])}. "
        "If those are data, add a header row."
    )


def build_table_rows(header: TableRow, body: Iterable[list[str]]) -> Iterator[Row]:
    """Leaves out blank rows, unnamed columns, and the repeated header of concatenated files."""
    names = [cell.strip() for cell in header.cells]
    for cells in body:
        if "".join(cells).strip() and [cell.strip("\ufeff ") for cell in cells] != names:
            padded = cells + [""] * (len(names) - len(cells))
            yield build_row(pair for pair in zip(names, padded, strict=False) if pair[0])
