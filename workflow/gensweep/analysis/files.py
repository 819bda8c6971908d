"""Writing results.json, the CSV files, and the copy that history keeps."""

import csv
import io
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from gensweep.analysis.document import Document
from gensweep.analysis.output_table import build_output_table
from gensweep.core.formatting import escape_controls
from gensweep.store.cache import write_atomically

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _format_field(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):  # without the quote, a spreadsheet would run a formula
        return "'" * value.startswith(FORMULA_STARTS) + escape_controls(value)
    return value


def _render_csv(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(_format_field, row) for row in [header, *rows]
    )
    return text.getvalue().encode()


def write_results(document: Document, directory: Path) -> list[Path]:
    """Write the files, and return those that must stay for the sweep to be up to date."""
    cells, samples = document["cells"], document["samples"]
    contents = {
        "results.json": to_json(document),
        "results.csv": _render_csv(cells[0], (cell.values() for cell in cells)),
        "samples.csv": _render_csv(samples, zip(*samples.values(), strict=True)),
        "outputs.csv": _render_csv(*build_output_table(document)),
    }
    stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%f")[:-3]
    write_atomically(directory / "history" / f"{stamp}Z.json", contents["results.json"])
    for name, content in contents.items():
        write_atomically(directory / name, content)
    return [directory / name for name in contents]
