"""Tying processes to one another, so that none is left to run beside a timed job.

Only Linux can. Elsewhere the machine lock, which an orphan keeps, makes timed jobs wait for it.
"""

import ctypes
import os
import signal
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def _call_prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def set_parent_death_signal(signal_number: int) -> None:
    """Receive this signal when the parent process ends, however it does."""
    _call_prctl(PR_SET_PDEATHSIG, signal_number)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends."""
    _call_prctl(PR_SET_CHILD_SUBREAPER, 1)


def is_same_user(connection: socket.socket) -> bool:
    """Whether the process at the other end of a Unix socket has this process's user id."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def raise_oom_score() -> None:
    """When memory runs out, have the kernel choose this process over its supervisors."""
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def record_stops() -> None:
    """Keep SIGCONT pending, as evidence of a stop. Call this before any thread starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])  # it still continues the process


def consume_continue_signal() -> bool:
    """Whether this process was stopped and continued, as by Ctrl-Z, since the last call."""
    is_pending = signal.SIGCONT in signal.sigpending()
    if is_pending:
        signal.sigwait([signal.SIGCONT])
    return is_pending


def close_in_children(descriptor: int) -> None:
    """Let no child, forked or started, hold what `descriptor` is open on."""
    os.set_inheritable(descriptor, False)
    os.register_at_fork(
        after_in_child=lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    )
