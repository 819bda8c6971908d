"""Filling in the manual between `<!-- generated: KIND [NAME] -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from gensweep.core import columns
from tools.reference.engines import render_engine_tables
from tools.reference.keys import render_key_table, render_schema
from tools.reference.table import render_table

MARKED = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _render_column_table(record: str) -> str:
    declared = fields(getattr(columns, record))
    return render_table(
        ["Column", "Meaning"], ([f"`{c.name}`", c.metadata["meaning"]] for c in declared)
    )


KINDS: dict[str, Callable[..., str]] = {
    "columns": _render_column_table,
    "engines": render_engine_tables,
    "keys": render_key_table,
}


def fill_page(page: str) -> str:
    """`page`, with whatever stands between each pair of markers replaced."""

    def render_part(match: re.Match[str]) -> str:
        kind, *name = match[2].split()
        return f"{match[1]}\n{KINDS[kind](*name)}\n\n{match[3]}"

    return MARKED.sub(render_part, page)


def render_files(root: Path) -> dict[Path, str]:
    """What the schema and each page of a checkout should hold."""
    pages = {file: fill_page(file.read_text("utf-8")) for file in root.glob("docs/*.md")}
    return {root / "config.schema.json": render_schema(), **pages}
