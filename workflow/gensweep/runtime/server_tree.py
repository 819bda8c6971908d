"""A launched server's processes, under their supervisor."""

import select
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from gensweep.core.errors import EngineFailure
from gensweep.runtime.http_target import is_loopback
from gensweep.runtime.interpreter import build_module_command
from gensweep.specs.job import Job

POLL_INTERVAL_S = 0.05
MAX_STALL_S = 300
MAX_START_S = 3600
MIN_PROGRESS = 0.1  # CPU seconds a second; answering health checks takes less
BYTES_PER_CPU_S = 1e7  # reading this much from a disk is as much progress as one CPU second
LOG_TAIL_BYTES = 2**14
ERROR_WORDS = ("error", "failed", "cannot", "invalid", "out of memory")


class ServerTree:
    """Starts `command`. It and all its descendants end with `close`, or with this process."""

    def __init__(
        self, command: list[str], variables: dict[str, str], directory: Path, job: Job
    ) -> None:
        self.job = job
        supervisor = build_module_command(None, "gensweep.runtime.server_supervisor")
        with job.log.open("a") as log:
            self.log_offset = log.tell()
            self.supervisor = subprocess.Popen(
                [*supervisor, str(directory), *command],
                bufsize=0,
                env=variables,
                pass_fds=[] if job.lock is None else [job.lock],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # a signal to the job's group must leave it to clean up
            )
        assert self.supervisor.stdin and self.supervisor.stdout
        self.lifeline, self.reports = self.supervisor.stdin, self.supervisor.stdout
        self.exit_fd = self.reports.fileno()  # readable once the server has exited
        self.exit_cause: str | None = None
        self.process: psutil.Process | None = None
        with suppress(ValueError, psutil.NoSuchProcess):  # it could not start, or has exited
            self.process = psutil.Process(int(self.reports.readline()))

    def close(self) -> None:
        """Return once the server and its descendants have ended."""
        self.lifeline.close()
        self.supervisor.wait()
        self.reports.close()

    def check_alive(self, grace_s: float = 0) -> None:
        """Raise EngineFailure if the server has exited, or does within `grace_s`."""
        if not self.exit_cause:
            poller = select.poll()
            poller.register(self.exit_fd, select.POLLIN)
            if not poller.poll(grace_s * 1000):
                return
            self.exit_cause = self._describe_exit()
        raise EngineFailure(self.exit_cause)

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Raise EngineFailure if the server exits first, or stops using the CPU and the disk."""
        stall_s = min(MAX_STALL_S, self.job.call_timeout_s)
        start = window_start = time.monotonic()
        work_s = 0.0
        while not is_ready():
            self.check_alive(POLL_INTERVAL_S)
            if (now := time.monotonic()) - window_start < stall_s:
                continue
            previous_work_s, work_s, window_start = work_s, self._read_work_s(), now
            if abs(work_s - previous_work_s) < MIN_PROGRESS * stall_s:
                raise EngineFailure(
                    f"the server is not ready, and has made no progress for {stall_s:g} s"
                )
            if now - start > MAX_START_S:
                raise EngineFailure(f"the server is not ready after {MAX_START_S} s")

    def _read_work_s(self) -> float:
        work_s = 0.0
        for process in psutil.Process(self.supervisor.pid).children(recursive=True):
            with suppress(psutil.Error, AttributeError):  # macOS has no io_counters
                work_s += sum(process.cpu_times()[:4])
                work_s += process.io_counters().read_bytes / BYTES_PER_CPU_S
        return work_s

    def _describe_exit(self) -> str:
        report = self.reports.readline()
        self.supervisor.wait()
        if not report:
            cause = (
                "the server could not start" if self.process is None else "the server was killed"
            )
        elif (code := int(report)) == -signal.SIGKILL:
            return "the server was killed (SIGKILL), most likely for lack of memory"
        elif code < 0:
            cause = f"the server crashed ({signal.Signals(-code).name})"
        else:
            cause = f"the server exited with status {code}"
        return f"{cause}: {self._find_error_line()}".removesuffix(": ")

    def _find_error_line(self) -> str:
        """The last line of the server's output that reports an error, or else its last line."""
        with self.job.log.open("rb") as log:
            log.seek(max(self.log_offset, self.job.log.stat().st_size - LOG_TAIL_BYTES))
            lines = log.read().decode(errors="replace").strip().splitlines() or [""]
        errors = [line for line in lines if any(word in line.lower() for word in ERROR_WORDS)]
        return " ".join((errors or lines)[-1].split())[:300]


def check_loopback_only(port: int) -> None:
    """Raise EngineFailure if other machines can connect to `port`."""
    with suppress(psutil.AccessDenied):  # macOS
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr:
                host, listening_port = connection.laddr
                if listening_port == port and not is_loopback(host):
                    raise EngineFailure(
                        f"the server listens on {host}, where other machines can reach it. "
                        "Add its flag for the address 127.0.0.1 to `command`"
                    )
