"""The schemas and SQLite files of a text-to-SQL dataset."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError, suggest_choice
from gensweep.data.field_names import DATABASE_FIELDS
from gensweep.data.formats.text import open_text
from gensweep.data.metrics.sql_process import open_read_only
from gensweep.data.rows import LayoutMismatch, Row, SkippedRecord, convert_to_text, get_field

_SQLITE_SUFFIXES = (".sqlite", ".sqlite3", ".db")


def find_sqlite_files(directory: Path) -> dict[str, Path]:
    """Databases by name, from `name.sqlite` or Spider's `name/name.sqlite`."""
    nested = (path for path in directory.glob("*/*") if path.stem == path.parent.name)
    paths = sorted([*directory.glob("*"), *nested])
    files: dict[str, Path] = {}
    for path in paths:
        if path.suffix not in _SQLITE_SUFFIXES or not path.is_file():
            continue
        if files.setdefault(path.stem, path) != path:
            raise UserError(f"{files[path.stem]} and {path} have the same name. Keep one.")
    if not files:
        raise UserError(
            f"{directory} is not a directory that holds NAME.sqlite or NAME/NAME.sqlite."
        )
    return files


def _describe(tables: dict[str, list[str]], joins: list[str]) -> str:
    """Joins come last, so that a schema shortened from its end loses them before any table."""
    lines = [f"{table}({', '.join(columns)})" for table, columns in tables.items()]
    return "\n".join([line for line in lines if not line.startswith("sqlite_")] + sorted(joins))


def _format_spider_schema(entry: dict[str, Any]) -> str:
    names, columns = entry["table_names_original"], entry["column_names_original"]
    tables = {
        name: [column for owner, column in columns if owner == index]
        for index, name in enumerate(names)
    }
    qualified = [f"{names[owner]}.{column}" for owner, column in columns]
    keys = entry.get("foreign_keys", [])
    return _describe(tables, [f"{qualified[child]} = {qualified[key]}" for child, key in keys])


def read_spider_schemas(path: Path) -> dict[str, str]:
    try:
        with open_text(path) as stream:
            return {entry["db_id"]: _format_spider_schema(entry) for entry in json.load(stream)}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is not in the format of Spider's tables.json: a list of objects with db_id, "
            f"table_names_original and column_names_original ({error!r})."
        ) from error


# A foreign key that names no column refers to its parent's primary key.
_JOINS = """
SELECT t.name || '.' || k."from" || ' = ' || k."table" || '.' || coalesce(k."to", p.name)
FROM sqlite_master t JOIN pragma_foreign_key_list(t.name) k
LEFT JOIN pragma_table_info(k."table") p ON p.pk = k.seq + 1 WHERE t.type = 'table'"""
_COLUMNS = """
SELECT t.name, c.name FROM sqlite_master t JOIN pragma_table_info(t.name) c
WHERE t.type IN ('table', 'view') ORDER BY t.rowid, c.cid"""


def read_sqlite_schema(path: Path) -> str:
    tables: dict[str, list[str]] = {}
    try:
        with closing(open_read_only(path)) as connection:
            for table, column in connection.execute(_COLUMNS):
                tables.setdefault(table, []).append(column)
            joins = [join for (join,) in connection.execute(_JOINS) if join]
    except sqlite3.Error as error:
        raise UserError(f"{path} cannot be read as an SQLite database: {error}.") from error
    if not tables:
        raise UserError(f"{path} has no tables. Replace it with the whole database.")
    return _describe(tables, joins)


def _find_entry[T](row: Row, known: dict[str, T], origin: Path) -> T:
    field = next((name for name in DATABASE_FIELDS if name in row), None)
    if field is None and len(known) == 1:
        return next(iter(known.values()))
    if not (name := (convert_to_text(get_field(row, field or "db_id")) or "").strip()):
        raise SkippedRecord("no db_id to name its database")
    if name not in known:
        raise LayoutMismatch(f"{origin} has no database {name!r}. {suggest_choice(name, known)}")
    return known[name]


class Databases:
    """Finds each row's schema and SQLite file, where the dataset has them."""

    def __init__(self, dataset: Dataset) -> None:
        self._schemas = dataset.schemas
        self._directory = dataset.database_directory if dataset.metric == "sql_execution" else None
        self._files = find_sqlite_files(self._directory) if self._directory else {}
        self._sources: dict[str, str | Path] = {}
        self._read: dict[Path, str] = {}
        if self._schemas is not None:
            read = find_sqlite_files if self._schemas.is_dir() else read_spider_schemas
            self._sources.update(read(self._schemas))

    @property
    def have_schemas(self) -> bool:
        return self._schemas is not None

    def find_schema(self, row: Row) -> str | None:
        if self._schemas is None:
            return None
        source = _find_entry(row, self._sources, self._schemas)
        return source if isinstance(source, str) else self._read_schema(source)

    def find_file(self, row: Row) -> str | None:
        if self._directory is None:
            return None
        path = _find_entry(row, self._files, self._directory)
        self._read_schema(path)  # a damaged file is an error now, not a missing score later
        return str(path)

    def _read_schema(self, path: Path) -> str:
        if path not in self._read:
            self._read[path] = read_sqlite_schema(path)
        return self._read[path]
