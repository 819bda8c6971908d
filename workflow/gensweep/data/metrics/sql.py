"""Execution match: a model's SQL gives the same rows as the reference, and can do no harm."""

import marshal
import re
import subprocess
import sys
from collections import Counter
from contextlib import suppress

from gensweep.core.errors import UserError
from gensweep.data.metrics import sql_process
from gensweep.data.metrics.sql_process import Rows

MAX_QUERY_SECONDS = 5.0

_FENCE = re.compile(
    r"```(?:(?:sql\w*)?[ \t]*\n|sql\w* )?(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE
)
_QUOTED_OR_COMMENT = re.compile(
    r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/""", re.DOTALL
)


class QueryRunner:
    """Runs queries in a child process, since SQLite cannot interrupt a slow function call."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run_query(self, database: str, sql: str) -> Rows | None:
        """The rows, or None if the query fails, does anything but read, or passes a limit."""
        if self._process is None:
            command = [sys.executable, "-I", "-S", sql_process.__file__]
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process = self._process
        assert process.stdin and process.stdout
        with suppress(EOFError, BrokenPipeError):
            marshal.dump((database, sql, MAX_QUERY_SECONDS), process.stdin)
            process.stdin.flush()
            rows: Rows | None = marshal.load(process.stdout)
            return rows
        exit_status = process.wait()
        self.close()
        if exit_status >= 0:  # a timeout ends the process with a signal
            raise UserError(f"{database} cannot be queried: SQLite exited with {exit_status}.")
        return None

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


def _mask_literals(sql: str) -> str:
    """`sql` with its strings, quoted names and comments blanked out."""
    return _QUOTED_OR_COMMENT.sub(lambda match: " " * len(match[0]), sql)


def _extract_first_statement(sql: str) -> str:
    return sql[: len(_mask_literals(sql).partition(";")[0])]


def _list_candidate_queries(output: str) -> list[str]:
    """Where a reply's query may be: in a fenced block, before any fence, or its first paragraph."""
    bare = output.partition("```")[0].strip()
    candidates = [*_FENCE.findall(output)[:1], bare, bare.partition("\n\n")[0]]
    return list(dict.fromkeys(map(_extract_first_statement, candidates)))


def is_ordered(sql: str) -> bool:
    """Whether the outermost query has ORDER BY. One in a subquery or window orders no result."""
    code, replaced = _mask_literals(sql), 1
    while replaced:
        code, replaced = re.subn(r"\([^()]*\)", " ", code)
    return re.search(r"\border\s+by\b", code, re.IGNORECASE) is not None


def _round_rows(rows: Rows) -> Rows:
    """Sums taken in another order differ in their last digits."""
    return [tuple(float(f"{v:.12g}") if _is_fraction(v) else v for v in row) for row in rows]


def _is_fraction(value: object) -> bool:
    return isinstance(value, float) and not value.is_integer()


def score_execution(
    runner: QueryRunner, database: str, reference: str, output: str
) -> float | None:
    """1 or 0; None if the reference itself does not run."""
    reference = _list_candidate_queries(reference)[0]
    if (expected := runner.run_query(database, reference)) is None:
        return None
    results = (runner.run_query(database, sql) for sql in _list_candidate_queries(output))
    if (actual := next((rows for rows in results if rows is not None), None)) is None:
        return 0.0
    expected, actual = _round_rows(expected), _round_rows(actual)
    if is_ordered(reference):
        return float(actual == expected)
    return float(Counter(actual) == Counter(expected))
