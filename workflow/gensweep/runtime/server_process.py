"""A job's handle on a server: one that it launches, or an endpoint that is already running."""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import psutil

from gensweep.core import memory
from gensweep.core.errors import EngineFailure
from gensweep.core.gpu import find_gpu
from gensweep.core.variables import build_engine_variables
from gensweep.data import tokenizer
from gensweep.runtime.gpu_monitor import GpuMonitor
from gensweep.runtime.http_target import AUTHORIZATION_STATUSES, HttpTarget
from gensweep.runtime.load_client import LoadClient, ServerExited
from gensweep.runtime.server_tree import ServerTree, check_loopback_only
from gensweep.runtime.worker_process import SECRETS
from gensweep.servers import LAUNCHERS
from gensweep.servers.base import HOST, Launch
from gensweep.servers.messages import HttpError
from gensweep.specs.job import Job
from gensweep.specs.servers import Endpoint, LaunchedServer, LoadRun, Request
from gensweep.specs.targets import Artifact

HEALTH_TIMEOUT_S = 5
ENDPOINT_TIMEOUT_S = 120  # of an untimed request
EXIT_GRACE_S = 0.3  # a dying server closes its connections before its exit is reported


class ServerProcess:
    """One server. Call `start`; a launched one ends on `close` or on leaving the `with` block."""

    def __init__(
        self,
        server: LaunchedServer | Endpoint,
        artifact: Artifact,
        job: Job,
        context_tokens: int,
        threads: int,
    ) -> None:
        """`context_tokens` is the most that one request needs, prompt and output together."""
        self.server, self.job, self.threads = server, job, threads
        self.process: psutil.Process | None = None
        self.gpu_monitor: GpuMonitor | None = None
        self.settings: dict[str, Any] = {}
        self.versions: dict[str, str] = {}
        self.load_s: float | None = None  # from the launch until the model is loaded
        self.command: list[str] = []
        self.api = server.api or "completions"
        self._launch = Launch(
            replace(artifact.setup, threads=threads, options=getattr(server, "options", {})),
            artifact.path.absolute(),
            artifact.source.absolute(),
            artifact.tokenizer / tokenizer.FILE,
            context_tokens,
            server.api,
            server.served_model,
        )
        self._tree: ServerTree | None = None
        self._cleanup = ExitStack()
        self._peak_was_reset = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the load client, and a launched server with all its descendants."""
        self._cleanup.close()

    def start(self) -> None:
        """Return once the model is loaded. Raises EngineFailure or Unsupported, after `close`."""
        try:
            with self._explain_failures():
                if isinstance(self.server, Endpoint):
                    self._connect_endpoint(self.server)
                else:
                    self._launch_server(self.server)
        except BaseException:
            self.close()
            raise

    def reset_peak(self) -> None:
        """Start a new peak of memory."""
        self._peak_was_reset = self.process is not None and memory.reset_peak(self.process.pid)

    def read_peak_mb(self) -> float | None:
        """The process tree's peak since `reset_peak`. None where it cannot be measured."""
        if self.process is None or not self._peak_was_reset:
            return None
        return memory.read_peak_mb(self.process.pid)

    def run_load(
        self,
        requests: list[Request],
        timeout_s: float,
        concurrency: int | None = None,
        due_times_s: list[float] | None = None,
        max_seconds: float | None = None,
    ) -> LoadRun:
        """Send `requests` in order from `concurrency` users, or each at its due time, or else all
        at once. None starts after `max_seconds`, and each may take `timeout_s`.

        Raises EngineFailure if the server refuses the API key or has died, and Unsupported if it
        cannot take these requests. Any other failure is a reply's `error`.
        """
        with self._explain_failures():
            if self._tree:
                self._tree.check_alive()
            run = self._client.run_load(requests, timeout_s, concurrency, due_times_s, max_seconds)
            last_reply = max(run.replies, key=lambda reply: reply.end_s, default=None)
            if last_reply and (last_reply.error or "").startswith(("connection", "broken")):
                if self._tree:
                    self._tree.check_alive(EXIT_GRACE_S)
                elif self._fetch_health_status(ENDPOINT_TIMEOUT_S) is None:
                    raise EngineFailure(f"the endpoint no longer answers ({last_reply.error})")
            return run

    def _connect_endpoint(self, endpoint: Endpoint) -> None:
        self._target = HttpTarget(endpoint.url.rstrip("/"), _read_api_key(endpoint.api_key_env))
        self._launcher = LAUNCHERS[endpoint.launcher](self._launch)
        self._connect(min(ENDPOINT_TIMEOUT_S, self.job.call_timeout_s))

    def _launch_server(self, server: LaunchedServer) -> None:
        # Not in /tmp, which may be too small for a copy of the model.
        directory = Path(tempfile.mkdtemp(prefix="server-", dir=self.job.directory)).absolute()
        self._cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        port = _find_free_port()
        launcher = self._launcher = LAUNCHERS[server.launcher](
            replace(
                self._launch,
                program=server.program,
                command=server.command,
                port=port,
                directory=directory,
            )
        )
        self._target = HttpTarget(f"http://{HOST}:{port}{launcher.base_path}")
        try:
            launcher.prepare_files()
        except OSError as error:
            raise EngineFailure(f"the server's files could not be prepared: {error}") from None
        self.command = launcher.build_command()
        self.versions = {server.launcher: server.version} if server.version else {}
        gpu = find_gpu(self._launch.setup.device)
        self.gpu_monitor = GpuMonitor(gpu) if gpu else None
        tree = self._tree = ServerTree(self.command, self._build_variables(), directory, self.job)
        self._cleanup.callback(tree.close)
        start = time.perf_counter()
        self.process = tree.process
        tree.wait_until(lambda: (self._fetch_health_status(HEALTH_TIMEOUT_S) or 500) < 500)
        check_loopback_only(port)
        self._connect(self.job.call_timeout_s)
        self.load_s = time.perf_counter() - start
        if self.gpu_monitor and self.process:
            self.gpu_monitor.identify_engine(self.process)
            if not self.gpu_monitor.read_memory_mb():
                raise EngineFailure("the server does not use the GPU. Install a build for CUDA")

    def _build_variables(self) -> dict[str, str]:
        setup, launcher = self._launch.setup, self._launcher
        variables = {
            name: value
            for name, value in os.environ.items()
            if name not in SECRETS and not name.startswith(launcher.ignored_variables)
        }
        if self.gpu_monitor:
            variables["CUDA_VISIBLE_DEVICES"] = self.gpu_monitor.gpu.uuid
        elif setup.device == "cpu" and not launcher.launch.command:
            variables["CUDA_VISIBLE_DEVICES"] = "-1"
        if setup.precision == "fp32":  # or cuBLAS may round products to TF32
            variables["NVIDIA_TF32_OVERRIDE"] = "0"
        return variables | build_engine_variables(self.threads) | launcher.build_variables()

    def _connect(self, timeout_s: float) -> None:
        launcher = self._launcher
        try:
            self.settings = launcher.connect(partial(self._target.fetch_json, timeout_s=timeout_s))
        except (LookupError, TypeError, AttributeError) as error:
            raise EngineFailure(f"the server's response has an unknown form ({error!r})") from None
        self.api = launcher.api
        self._client = LoadClient(
            self._target, launcher, self._tree.exit_fd if self._tree else None
        )
        self._cleanup.callback(self._client.close)

    def _fetch_health_status(self, timeout_s: float) -> int | None:
        """The HTTP status, or None if no response came."""
        try:
            self._target.fetch_json(self._launcher.health_path, timeout_s=timeout_s)
        except HttpError as error:
            return error.status
        return 200

    @contextmanager
    def _explain_failures(self) -> Iterator[None]:
        """Raise each failure as an EngineFailure that names its cause and any log."""
        try:
            try:
                yield
            except (HttpError, ServerExited) as error:
                if self._tree:
                    self._tree.check_alive(EXIT_GRACE_S)
                if isinstance(error, HttpError) and error.status in AUTHORIZATION_STATUSES:
                    raise EngineFailure(f"{error}: {self._describe_key_fix()}") from None
                raise EngineFailure(str(error)) from None
        except EngineFailure as failure:
            if not self._tree:
                raise
            raise EngineFailure(f"{str(failure).rstrip('.')}. See {self.job.log}") from None

    def _describe_key_fix(self) -> str:
        if not isinstance(self.server, Endpoint):
            return "the server demands an API key. Start it without one"
        if self.server.api_key_env:
            return f"{self.server.url} refuses the API key in ${self.server.api_key_env}"
        return f"{self.server.url} needs an API key. Name its variable with `api_key_env`"


def _read_api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    if not (key := os.environ.get(variable, "").strip()):
        raise EngineFailure(f"${variable}, which `api_key_env` names, is not set")
    if not (key.isascii() and key.isprintable()):
        raise EngineFailure(f"${variable} holds a character that an HTTP header cannot carry")
    return key


def _find_free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])
