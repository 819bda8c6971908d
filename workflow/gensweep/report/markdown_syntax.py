"""GitHub-flavoured Markdown in which users' and models' text stays text."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from gensweep.core.formatting import escape_controls

_MARKUP = re.compile(
    r"""[\\`*\[\]<>|&~$\#]
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore inside a word is no emphasis
    | ^[-+] | :(?=//) | (?<=www)\.  # bullets and bare links
    """,
    re.VERBOSE,
)


def escape_markdown(text: object) -> str:
    """`text` on one line, with nothing that Markdown would act on."""
    line = _MARKUP.sub(r"\\\g<0>", escape_controls(" ".join(str(text).split())))
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", line)


def render_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table of plain text, without the columns that are blank throughout."""
    body = [["" if value is None else escape_markdown(value) for value in row] for row in rows]
    kept = [index for index in range(len(header)) if any(row[index] for row in body)]
    return format_table(
        [escape_markdown(header[i]) for i in kept], [[row[i] for i in kept] for row in body]
    )


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are Markdown already. Long cells widen no other row."""
    padded = tabulate(rows, header, tablefmt="github", disable_numparse=True)
    return re.sub(
        r"-{48,}", "-" * 48, re.sub(r" {2,}\|$| {48,}\|", " |", padded, flags=re.MULTILINE)
    )


def render_bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape_markdown(item)}" for item in items)


def render_code_block(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{escape_controls(code.rstrip())}\n{fence}"
