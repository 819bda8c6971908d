"""The child process that runs untrusted SQL. It imports only the standard library."""

import marshal
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

MAX_ROWS = 100_000
MAX_VALUE_BYTES = 1_000_000
MAX_RESULT_BYTES = 50_000_000
MAX_COLUMNS = 200  # bounds one row, which is built before its size can be checked
MAX_HEAP_BYTES = 500_000_000

Rows = list[tuple[object, ...]]

_READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


def open_read_only(path: Path) -> sqlite3.Connection:
    """`mode=ro` alone creates -wal and -shm files; `immutable` ignores those that exist."""
    path = path.resolve()
    has_journal = any(Path(f"{path}-{kind}").exists() for kind in ("wal", "journal"))
    uri = f"{path.as_uri()}?mode=ro&immutable={int(not has_journal)}"
    connection = sqlite3.connect(uri, uri=True)
    # Some of Spider's databases hold text that is not UTF-8.
    connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")
    return connection


def _authorize_action(action: int, *_: str | None) -> int:
    return sqlite3.SQLITE_OK if action in _READS else sqlite3.SQLITE_DENY


def _fetch_rows(cursor: sqlite3.Cursor) -> Rows | None:
    if cursor.description is None:
        return None
    rows: Rows = []
    size = 0
    for row in cursor:
        size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
        if len(rows) == MAX_ROWS or size > MAX_RESULT_BYTES:
            return None
        rows.append(row)
    return rows


def _execute_query(database: str, sql: str) -> Rows | None:
    with closing(open_read_only(Path(database))) as connection:
        connection.execute("SELECT 1 FROM sqlite_master")  # read the schema before limits apply
        connection.execute("PRAGMA temp_store = MEMORY")  # sorts count against the heap limit
        connection.execute(f"PRAGMA hard_heap_limit = {MAX_HEAP_BYTES}")
        connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, MAX_COLUMNS)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        connection.set_authorizer(_authorize_action)
        try:
            return _fetch_rows(connection.execute(sql))
        except (sqlite3.Error, ValueError, MemoryError):
            return None


def serve_queries() -> None:
    """Answers each (database, sql, timeout) on stdin. SIGALRM ends the process at a timeout."""
    for number in (signal.SIGALRM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)
    with suppress(EOFError):
        while True:
            database, sql, timeout_s = marshal.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_REAL, timeout_s)
            rows = _execute_query(database, sql)
            signal.setitimer(signal.ITIMER_REAL, 0)
            marshal.dump(rows, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_queries()
