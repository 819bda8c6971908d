"""Excel workbooks. A cell gives its stored value as text, and a formula its last result."""

import datetime
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from gensweep.core.errors import UserError, suggest_choice
from gensweep.data.formats.table import (
    HEADER_SEARCH_ROWS,
    MissingHeader,
    TableRow,
    build_table_rows,
    find_header,
)
from gensweep.data.rows import Row

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_UNCOMPRESSED_BYTES = 500_000_000
MAX_CELLS = 20_000_000


@dataclass(frozen=True)
class Sheet:
    name: str
    location: str  # for messages
    header: TableRow
    cells: list[list[str]]

    def read_rows(self) -> Iterator[Row]:
        return build_table_rows(self.header, islice(self.cells, self.header.line, None))


def load_sheet(path: Path, name: str | None, requested_fields: set[str]) -> Sheet:
    """The sheet called `name`, or else the only visible one that has a requested column."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                raise UserError(
                    f"{path} is over {MAX_UNCOMPRESSED_BYTES:,} bytes when uncompressed. "
                    "Save the sheet as .csv."
                )
        with CalamineWorkbook.from_path(path) as workbook:
            return _select_sheet(path, workbook, name, requested_fields)
    except (CalamineError, zipfile.BadZipFile, OSError) as error:
        raise UserError(
            f"{path} cannot be read as a workbook: {error}. "
            "Save it as .xlsx without a password, or as .csv."
        ) from error


def _select_sheet(
    path: Path, workbook: "CalamineWorkbook", name: str | None, requested_fields: set[str]
) -> Sheet:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    worksheets = [one for one in workbook.sheets_metadata if one.typ == SheetTypeEnum.WorkSheet]
    if name is None:
        names = [one.name for one in worksheets if one.visible == SheetVisibleEnum.Visible]
    else:
        names = [one.name for one in worksheets if one.name.casefold() == name.casefold()]
        if not names:
            choices = suggest_choice(name, (one.name for one in worksheets))
            raise UserError(f"{path} has no `sheet:` {name!r}. {choices}")
    sheets, errors = [], []
    for sheet_name in names:
        location = f"{path}, sheet {sheet_name!r}"
        cells = _read_cells(
            workbook.get_sheet_by_name(sheet_name, load_merged_cells=True), location
        )
        head = [TableRow(line, row) for line, row in enumerate(cells[:HEADER_SEARCH_ROWS], 1)]
        try:
            header = find_header(location, [head], requested_fields)
        except MissingHeader as error:
            errors.append(str(error))
        else:
            sheets.append(Sheet(sheet_name, location, header, cells))
    if not sheets:
        raise UserError("\n".join(errors[:10]) or f"{path} has no visible sheet.")
    with_records = [sheet for sheet in sheets if any(sheet.read_rows())] or sheets[:1]
    if len(with_records) > 1:
        raise UserError(
            f"{path} has several sheets that could hold the prompts: "
            f"{', '.join(sheet.name for sheet in with_records)}. Choose one with `sheet:`."
        )
    return with_records[0]


def _read_cells(sheet: "CalamineSheet", location: str) -> list[list[str]]:
    last_row, last_column = sheet.end or (0, 0)
    if (last_row + 1) * (last_column + 1) > MAX_CELLS:
        raise UserError(
            f"{location} spans over {MAX_CELLS:,} cells, up to row {last_row + 1} and column "
            f"{last_column + 1}. Remove the cells outside the table, or save it as .csv."
        )
    cells = [list(map(_format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    # A cell that is merged over several rows, such as a category, belongs to each of them.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges:
        for row in cells[top + 1 : bottom + 1] if left <= last_column else ():
            if any(row):
                row[left] = cells[top][left]
    return cells


def _format_cell(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel's precision: 3 for 3.0, and 0.3 for =0.1+0.2
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value).replace("\r\n", "\n")
