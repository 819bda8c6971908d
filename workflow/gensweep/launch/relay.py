"""Showing on the login node what cluster jobs print. Each job appends to a file of its own."""

import atexit
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TextIO

SUFFIX = ".stderr"
POLL_S = 1


class Relay:
    """Copies the lines that appear under a sweep's log directory to the terminal, once each."""

    def __init__(self, terminal: TextIO) -> None:
        self.terminal = terminal
        self.shown: Counter[Path] = Counter()  # bytes
        self.lock = threading.Lock()

    def start(self, logs: Path) -> None:
        """Drop what earlier runs printed, and follow this one until the process ends."""
        self.logs = logs
        for file in self._list_files():
            file.unlink(missing_ok=True)
        threading.Thread(target=self._poll_files, daemon=True).start()
        atexit.register(self.flush_lines)

    def flush_lines(self) -> None:
        """Show every whole line that is new."""
        with self.lock:
            for file in self._list_files():
                with suppress(FileNotFoundError):
                    self._print_new_lines(file)

    def _list_files(self) -> list[Path]:
        return sorted(self.logs.glob(f"*/*{SUFFIX}"))

    def _print_new_lines(self, file: Path) -> None:
        if file.stat().st_size > self.shown[file]:
            lines, newline, _ = file.read_bytes()[self.shown[file] :].rpartition(b"\n")
            self.shown[file] += len(lines + newline)
            self.terminal.write((lines + newline).decode(errors="replace"))
            self.terminal.flush()

    def _poll_files(self) -> None:
        while True:
            time.sleep(POLL_S)
            self.flush_lines()
