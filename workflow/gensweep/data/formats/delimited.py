"""CSV and TSV. Every cell stays text: `NA`, `007` and `=1+1` are prompts like any other."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, tee
from pathlib import Path

from gensweep.core.errors import UserError
from gensweep.data.formats.table import HEADER_SEARCH_ROWS, TableRow, build_table_rows, find_header
from gensweep.data.formats.text import MAX_RECORD_CHARS, read_lines
from gensweep.data.rows import Row

_NO_DELIMITER = "\0"  # read_lines refuses NUL, so this splits no row


def read_delimited_rows(path: Path, requested_fields: set[str], is_tsv: bool) -> Iterator[Row]:
    """The rows under the header that names a requested column."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = list(islice(read_lines(path), 5 * HEADER_SEARCH_ROWS))
    heads = [_parse_head(lines, delimiter) for delimiter in ("\t,;|" if is_tsv else ",;\t|")]
    header = find_header(str(path), heads, requested_fields)
    yield from build_table_rows(header, _read_body(path, header, is_tsv))


def _parse_head(lines: list[str], delimiter: str) -> list[TableRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    with suppress(csv.Error):  # an oversized cell, which _read_body reports with its line
        for cells in islice(reader, HEADER_SEARCH_ROWS):
            rows.append(TableRow(line, cells, delimiter))
            line = reader.line_num + 1
    return rows


def _is_padded(header_lines: Iterable[str], delimiter: str) -> bool:
    """Whether a space follows each delimiter of the header, outside quotes."""
    _, *cells = next(csv.reader(header_lines, delimiter=delimiter))
    return bool(cells) and all(cell.startswith(" ") for cell in cells)


def _read_body(path: Path, header: TableRow, is_tsv: bool) -> Iterator[list[str]]:
    width, line = len(header.cells), header.line
    delimiter = header.delimiter if width > 1 else _NO_DELIMITER
    parsed_lines, raw_lines = tee(islice(read_lines(path), line - 1, None))
    is_padded = _is_padded(islice(read_lines(path), line - 1, None), delimiter)
    reader = csv.reader(parsed_lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        for cells in reader:
            row_lines = list(islice(raw_lines, header.line + reader.line_num - line))
            if "".join(cells[width:]).strip():
                raise UserError(
                    f"{path}, line {line}: {len(cells)} cells under a header of {width}. "
                    f"Put double quotes around a cell that contains {delimiter!r}."
                )
            if is_tsv and _is_merged_row(row_lines, width):
                raise UserError(
                    f"{path}, line {line}: a quote joins {len(row_lines)} lines that could each "
                    'be a row. If they are rows, write the cell as """text", with its own quote '
                    "doubled; if they are one cell, save the table as .csv or .xlsx."
                )
            if is_padded and cells and not row_lines[0].lstrip(" ").startswith('"'):
                cells[0] = row_lines[0].rstrip("\n").partition(delimiter)[0]  # with its indent
            if line > header.line:
                yield cells
            line += len(row_lines)
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. A cell that starts with a quote must end with one, "
            'and a quote inside it is written "".'
        ) from error


def _is_merged_row(lines: list[str], width: int) -> bool:
    """Many TSV writers quote nothing, so an opening quote may be part of a prompt."""
    return (
        len(lines) > 1
        and width > 1
        and all(line.count("\t") == width - 1 for line in lines if line.strip())
        and not any(line.startswith("\t") for line in lines)  # indented code
    )
