"""Chooses the reader for a dataset."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.formats.delimited import read_delimited_rows
from gensweep.data.formats.hub import load_split
from gensweep.data.formats.json_records import (
    find_records_key,
    read_nested_rows,
    read_top_level_rows,
)
from gensweep.data.formats.parquet import read_parquet_rows
from gensweep.data.formats.text import read_line_rows, read_whole_file_rows
from gensweep.data.formats.workbook import load_sheet
from gensweep.data.layout import list_requested_fields
from gensweep.data.rows import Row, convert_arrow_row, convert_to_row

_FORMATS = {
    ".json": "json",
    ".jsonl": "json_lines",
    ".ndjson": "json_lines",
    ".csv": "csv",
    ".tsv": "tsv",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".parquet": "parquet",
    ".txt": "text",
    ".md": "text",
}


@dataclass(frozen=True)
class Source:
    """Rows that can be read more than once."""

    name: str  # for messages
    rows: Callable[[], Iterable[Row]]
    label: str = "{}"  # for the report, around the name of the prompt's field


def open_source(dataset: Dataset) -> Source:
    if dataset.path is not None:
        return _open_file_source(dataset.path, dataset)
    if dataset.hub is not None:
        table, split = load_split(dataset.hub, dataset)
        label = f"{{}} ({split} split)" if split else "{}"
        return Source(dataset.hub, lambda: map(convert_arrow_row, table), label)
    return Source("`prompts:`", lambda: map(convert_to_row, dataset.prompts or []), "the config")


def _get_format(path: Path, dataset: Dataset) -> str:
    if path.is_dir():
        raise UserError(
            f"{path} is a directory. Name a file in it, or give the directory as `hub:`."
        )
    known = _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    if dataset.per_line is not None and known not in (None, "text"):
        raise UserError(f"{path}: `per_line:` applies only to text files. Remove it.")
    if dataset.records is not None and known != "json":
        raise UserError(f"{path}: `records:` applies only to .json files. Remove it.")
    if dataset.sheet is not None and known != "workbook":
        raise UserError(f"{path}: `sheet:` applies only to .xlsx files. Remove it.")
    if known is None and dataset.per_line is None:
        raise UserError(
            f"{path}: a prompt file's name ends in one of {', '.join(_FORMATS)}. Save it as one "
            "of those, or set `per_line:` to true or false to read it as plain text."
        )
    return known or "text"


def _open_text_source(path: Path, dataset: Dataset) -> Source:
    if dataset.per_line:
        return Source(str(path), partial(read_line_rows, path), "each line")
    if dataset.per_line is None and (dataset.sample or 1) > 1:
        raise UserError(
            f"{path} is read as one prompt, but `sample:` asks for {dataset.sample}. "
            "Set `per_line: true` for a prompt per line, or remove `sample:`."
        )
    return Source(str(path), partial(read_whole_file_rows, path), "the whole file")


def _open_file_source(path: Path, dataset: Dataset) -> Source:
    fields = list_requested_fields(dataset)
    match kind := _get_format(path, dataset):
        case "json" if key := dataset.records or find_records_key(path, fields):
            return Source(str(path), partial(read_nested_rows, path, key), f"{{}} (under {key})")
        case "json" | "json_lines":
            return Source(str(path), partial(read_top_level_rows, path, fields, kind != "json"))
        case "csv" | "tsv":
            return Source(str(path), partial(read_delimited_rows, path, fields, kind == "tsv"))
        case "workbook":
            sheet = load_sheet(path, dataset.sheet, fields)
            return Source(sheet.location, sheet.read_rows, f"{{}} (sheet {sheet.name})")
        case "parquet":
            return Source(str(path), partial(read_parquet_rows, path))
        case _:
            return _open_text_source(path, dataset)
