"""The parent of a server. It ends the server's whole process tree when the job ends, even by
SIGKILL, which it sees as the end of its standard input.

Usage: supervisor DIRECTORY COMMAND... It prints the server's process id, later its return code,
and deletes DIRECTORY. The server's output goes to standard error.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

from gensweep.core import lifetime
from gensweep.core.memory import list_descendants
from gensweep.runtime.file_limit import raise_file_limit


def _prepare_server() -> None:
    lifetime.set_parent_death_signal(signal.SIGKILL)
    lifetime.raise_oom_score()


def _kill_descendants() -> None:
    """Repeats, since a process may fork between the listing and its death."""
    with suppress(ChildProcessError):
        while True:
            for pid in list_descendants():
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            os.wait()


def supervise_server(directory: Path, command: list[str]) -> None:
    """Run `command` until it exits, standard input ends or SIGTERM arrives."""
    lifetime.adopt_orphans()
    raise_file_limit()
    try:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            close_fds=False,  # it inherits the machine lock
            process_group=0,
            preexec_fn=_prepare_server,
        )
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")

    def kill_group(*_: object) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGKILL)

    def wait_for_job() -> None:
        os.read(sys.stdin.fileno(), 1)
        server.kill()

    signal.signal(signal.SIGTERM, kill_group)
    threading.Thread(target=wait_for_job, daemon=True).start()
    try:
        os.write(1, b"%d\n" % server.pid)
        os.write(1, b"%d\n" % server.wait())
    finally:
        kill_group()
        _kill_descendants()
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # the job has ended
        supervise_server(Path(sys.argv[1]), sys.argv[2:])
