"""The load client: it splits a run over processes, and parses their transcripts afterwards."""

import math
import subprocess
import tempfile
import time
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
from pydantic_core import to_json

from gensweep.core.errors import EngineFailure
from gensweep.runtime.http_target import AUTHORIZATION_STATUSES, HttpTarget
from gensweep.runtime.interpreter import build_module_command
from gensweep.runtime.load_messages import EncodedCall, LoadShare, ShareResult
from gensweep.runtime.stream_parser import parse_transcript
from gensweep.servers.base import Launcher
from gensweep.servers.messages import HttpError
from gensweep.specs.servers import LoadRun, Request

# The load of one process where CPUs are plentiful. It is saturated at about SATURATION times this.
USERS_PER_PROCESS = 128
TOKENS_PER_S_PER_PROCESS = 10_000
SATURATION = 4
MAX_PROCESSES = 16
# A response's size limit. An event is about 250 bytes, and some servers echo the prompt.
BASE_RESPONSE_BYTES, BYTES_PER_OUTPUT_TOKEN, BYTES_PER_PROMPT_TOKEN = 2**16, 2**10, 2**6


class ServerExited(Exception):
    """The descriptor that `LoadClient` watches became readable during a run."""


class LoadClient:
    """Sends requests to one server. Its processes start on demand, and last until `close`."""

    def __init__(self, target: HttpTarget, launcher: Launcher, exit_fd: int | None = None) -> None:
        self.target, self.launcher, self.exit_fd = target, launcher, exit_fd
        self.processes: dict[Connection, subprocess.Popen[bytes]] = {}

    def close(self) -> None:
        """End the processes, and with them any requests in flight."""
        for connection, process in self.processes.items():
            process.kill()
            process.wait()
            connection.close()
        self.processes = {}

    def start_processes(self, count: int) -> list[Connection]:
        """Connections to `count` idle processes."""
        started = []
        while len(self.processes) < count:
            ours, theirs = Pipe()
            command = build_module_command(None, "gensweep.runtime.load_process")
            with theirs:
                self.processes[ours] = subprocess.Popen(
                    [*command, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                )
            ours.send(self.target)
            started.append(ours)
        self._receive_from_all(started)
        return list(self.processes)[:count]

    def run_load(
        self,
        requests: list[Request],
        timeout_s: float,
        concurrency: int | None = None,
        due_times_s: list[float] | None = None,
        max_seconds: float | None = None,
    ) -> LoadRun:
        """See `ServerProcess.run_load`. Raises HttpError if the server refuses the API key."""
        if due_times_s is not None and (concurrency or len(due_times_s) != len(requests)):
            raise ValueError("due_times_s needs one time for each request, and no concurrency")
        if not requests:
            return LoadRun([], 0.0, 0.0)
        calls = list(map(self._encode_call, requests))
        with tempfile.NamedTemporaryFile(prefix="gensweep-") as counter:
            limit_s = math.inf if max_seconds is None else max_seconds
            whole = LoadShare(calls, timeout_s, limit_s, Path(counter.name))
            if due_times_s is None:
                shares = _split_closed_loop(whole, min(concurrency or len(calls), len(calls)))
            else:
                token_count = sum(request.decoding.max_new_tokens for request in requests)
                shares = _split_open_loop(whole, due_times_s, token_count)
            try:
                results = self._run_shares(shares)
            except BaseException:
                self.close()
                raise
        return self._merge_results(results)

    def _encode_call(self, request: Request) -> EncodedCall:
        path, body = self.launcher.build_call(request)
        max_bytes = BASE_RESPONSE_BYTES + BYTES_PER_PROMPT_TOKEN * len(request.tokens)
        max_bytes += BYTES_PER_OUTPUT_TOKEN * request.decoding.max_new_tokens
        return EncodedCall(path, to_json(body), max_bytes)

    def _run_shares(self, shares: list[LoadShare]) -> list[ShareResult]:
        try:
            connections = self.start_processes(len(shares))
            for connection, share in zip(connections, shares, strict=True):
                connection.send(share)
            self._receive_from_all(connections)
            start = time.monotonic()  # one clock for all processes
            for connection in connections:
                connection.send(start)
            return self._receive_from_all(connections)
        except (EOFError, ConnectionError):
            raise EngineFailure("a process of the load client died") from None

    def _receive_from_all(self, connections: list[Connection]) -> list[Any]:
        """One message from each. None is read before all have one, so as not to disturb a run."""
        pending: list[Any] = list(connections)
        while pending:
            ready = wait(pending if self.exit_fd is None else [*pending, self.exit_fd])
            if self.exit_fd in ready:
                raise ServerExited
            pending = [connection for connection in pending if connection not in ready]
        return [connection.recv() for connection in connections]

    def _merge_results(self, results: list[ShareResult]) -> LoadRun:
        for cause in filter(None, (result.client_error for result in results)):
            raise EngineFailure(
                f"the load client could not open a connection ({cause}). "
                "Lower the load, or raise `ulimit -n`"
            )
        transcripts = [transcript for result in results for transcript in result.transcripts]
        for status in (transcript.status for transcript in transcripts):
            if status in AUTHORIZATION_STATUSES:
                raise HttpError(self.target.describe_status(status, b""), status)
        transcripts.sort(key=lambda transcript: transcript.index)
        lags_s = sorted(lag_s for result in results for lag_s in result.lags_s) or [0.0]
        return LoadRun(
            [parse_transcript(one, self.launcher.parse_event, self.target) for one in transcripts],
            client_lag_s=lags_s[math.ceil(0.95 * len(lags_s)) - 1],
            client_cpu_s=sum(result.cpu_s for result in results),
            was_stopped=any(result.was_stopped for result in results),
        )


def _limit_process_count(needed: float) -> int:
    """Half of the CPUs are left to a local server, unless the processes would be saturated."""
    cpu_count = psutil.cpu_count() or 1
    count = max(min(needed, cpu_count // 2), min(needed / SATURATION, cpu_count))
    return min(math.ceil(count), MAX_PROCESSES)


def _split_closed_loop(whole: LoadShare, user_count: int) -> list[LoadShare]:
    count = _limit_process_count(user_count / USERS_PER_PROCESS)
    return [replace(whole, user_count=len(range(n, user_count, count))) for n in range(count)]


def _split_open_loop(
    whole: LoadShare, due_times_s: list[float], token_count: int
) -> list[LoadShare]:
    tokens_per_s = token_count / max(1.0, *due_times_s)
    count = _limit_process_count(tokens_per_s / TOKENS_PER_S_PER_PROCESS)
    schedule = sorted(enumerate(due_times_s), key=lambda entry: entry[1])
    return [replace(whole, due_times_s=dict(schedule[n::count])) for n in range(count)]
