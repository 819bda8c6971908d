"""A table whose cells are Markdown themselves."""

import re
from collections.abc import Iterable

from gensweep.report.markdown_syntax import format_table


def render_table(header: list[str], rows: Iterable[list[str]]) -> str:
    """The table's lines, with no newline after the last."""
    padded = format_table(header, [[cell.replace("|", r"\|") for cell in row] for row in rows])
    return re.sub(r"(?<=\|)-{3,}(?=\|)", " --- ", re.sub(" {2,}\\|", " |", padded))
