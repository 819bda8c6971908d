"""Starting a worker as a fork of a server that has imported torch. Only Linux does this.

A server is shared by all the jobs of one run on one machine, and ends with that run. On a cluster,
each job has its own. Sockets have abstract names, so nothing is left behind.
"""

import json
import os
import socket
import subprocess
import sys
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from gensweep.core.lifetime import is_same_user
from gensweep.core.variables import get_runtime_variables
from gensweep.runtime.interpreter import build_module_command
from gensweep.runtime.watchdog import IDLE_TIMEOUT_S
from gensweep.store.cache import compute_digest

RUN_VARIABLE = "GENSWEEP_RUN_ID"
IMPORT_PREFIXES = ("PYTHON", "HF_", "TRANSFORMERS_")  # of variables that are read on import


@cache
def _open_run() -> tuple[str, socket.socket]:
    """An id, and a socket that accepts nothing: its clients see only that this process ended."""
    run_id = uuid.uuid4().hex
    return run_id, _listen(run_id)


def share_fork_servers() -> None:
    """Let the jobs that this process starts use the same servers, until it ends."""
    if sys.platform == "linux":
        os.environ[RUN_VARIABLE] = _open_run()[0]


def _listen(name: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(f"\0gensweep-{name}")
    except OSError:
        listener.close()
        raise
    listener.listen(socket.SOMAXCONN)
    return listener


def _connect(name: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    if connection.connect_ex(f"\0gensweep-{name}") or not is_same_user(connection):
        connection.close()
        raise ConnectionRefusedError(name)
    return connection


def _connect_to_server(python: str | None, variables: dict[str, str]) -> socket.socket:
    """Whoever binds the name starts the server. Connections queue until it has imported."""
    run_id = os.environ.get(RUN_VARIABLE) or _open_run()[0]
    read_on_import = {k: v for k, v in variables.items() if k.startswith(IMPORT_PREFIXES)}
    name = f"{run_id}-{compute_digest(python, read_on_import, get_runtime_variables())}"
    with suppress(OSError), _listen(name) as listener, _connect(run_id) as owner:
        descriptors = [listener.fileno(), owner.fileno()]
        command = build_module_command(python, "gensweep.worker.fork_server")
        psutil.Popen(
            [*command, *map(str, descriptors)],
            env=variables,
            pass_fds=descriptors,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    return _connect(name)


class ForkedProcess(psutil.Process):
    """A worker that is no child of this process."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.messages = connection, connection.makefile("rb")
        worker_pid, monitor_pid, self.import_s = json.loads(self.messages.readline())
        connection.settimeout(None)
        super().__init__(worker_pid)
        self.monitor = psutil.Process(monitor_pid)  # adopts the worker's orphans
        self.exit_code: int | None = None

    def wait(self, timeout: float | None = None) -> int | None:
        """The exit code, once the worker and all that it started have ended."""
        if not self.messages.closed:
            with self.connection, self.messages, suppress(OSError, ValueError):
                self.exit_code = int(self.messages.readline())
                self.connection.shutdown(socket.SHUT_WR)
                self.messages.read()
        return self.exit_code


def fork_worker(
    python: str | None, variables: dict[str, str], descriptors: list[int]
) -> ForkedProcess | None:
    """A worker with the log, requests, replies and any lock in `descriptors`.

    None if there is no server, as when an import fails. A new process then reports the cause.
    """
    if sys.platform != "linux":
        return None
    with suppress(OSError, ValueError, psutil.Error):
        connection = _connect_to_server(python, variables)
        connection.settimeout(IDLE_TIMEOUT_S)
        socket.send_fds(connection, [b"\n"], descriptors)
        request = {"directory": str(Path.cwd()), "variables": variables}
        connection.sendall(json.dumps(request).encode() + b"\n")
        return ForkedProcess(connection)
    return None
