"""A job's handle on an engine process. The job sleeps on a pipe while the engine works."""

import json
import os
import re
import select
import signal
import subprocess
import uuid
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic_core import to_json

from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.core.gpu import find_gpu
from gensweep.core.machine import count_physical_cores
from gensweep.core.variables import build_engine_variables
from gensweep.engines.base import Setup
from gensweep.runtime.forking import ForkedProcess, fork_worker
from gensweep.runtime.gpu_monitor import GpuMonitor
from gensweep.runtime.interpreter import build_module_command
from gensweep.runtime.watchdog import IDLE_TIMEOUT_S, Watchdog
from gensweep.specs.job import Job
from gensweep.specs.targets import Artifact, Environment, Runner
from gensweep.store.cache import DISK_FULL_ERRNOS, DISK_FULL_FIX, is_reusable
from gensweep.store.fingerprint import check_job_inputs

OWNER_VARIABLE = "GENSWEEP_WORKER_ID"  # marks the descendants of one worker
SECRETS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")  # engines are offline, and write to the log
GPU_OUT_OF_MEMORY = re.compile(r"(?i)cuda.{0,40}out of memory|cudaErrorMemoryAllocation")
FAILED_ALLOCATION = re.compile(r"Tried to allocate ([\d.]+) ([KMG])iB")  # torch's words


class Worker:
    """One engine process, which is killed on leaving the `with` block."""

    def __init__(self, runner: Runner, job: Job, threads: int | None = None) -> None:
        check_job_inputs()
        _check_environment(runner.environment, job)
        self.runner, self.job = runner, job
        self.threads = threads or runner.target.setup.threads or count_physical_cores()
        self.loaded: dict[str, Any] = {}
        gpu = find_gpu(runner.target.setup.device)
        self.gpu_monitor = GpuMonitor(gpu) if gpu else None
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        self.id = uuid.uuid4().hex
        self.process = self._start_process([their_requests, their_replies])
        os.close(their_requests)
        os.close(their_replies)
        self.requests, self.replies = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")

    def _start_process(self, pipes: list[int]) -> psutil.Process:
        target, python = self.runner.target, self.runner.environment.python
        variables = self._build_variables()
        descriptors = pipes if self.job.lock is None else [*pipes, self.job.lock]
        # Importing torch's compiler reads its cache directory, and may initialize a GPU.
        can_fork = target.engine == "torch" and not (self.gpu_monitor or target.setup.compile)
        with self.job.log.open("a") as log:
            forked = can_fork and fork_worker(python, variables, [log.fileno(), *descriptors])
            return forked or psutil.Popen(
                [*build_module_command(python, "gensweep.worker.main"), *map(str, pipes)],
                env={**variables, OWNER_VARIABLE: self.id},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _build_variables(self) -> dict[str, str]:
        target = self.runner.target
        variables = {name: value for name, value in os.environ.items() if name not in SECRETS}
        if self.runner.environment.is_managed:
            # uv writes no bytecode, and imports take twice as long without it.
            variables.pop("PYTHONDONTWRITEBYTECODE", None)
            variables.pop("PYTHONPATH", None)  # it would replace the locked libraries
        if self.gpu_monitor:  # so that every engine's first device is this one
            variables["CUDA_VISIBLE_DEVICES"] = self.gpu_monitor.gpu.uuid
        if target.setup.precision == "fp32":  # or cuBLAS may round products to TF32
            variables["NVIDIA_TF32_OVERRIDE"] = "0"
        if target.setup.compile:
            variables["TORCHINDUCTOR_CACHE_DIR"] = str(target.kernel_directory)
        return variables | build_engine_variables(self.threads)

    @property
    def process_root(self) -> psutil.Process:
        """The ancestor of all the engine's processes, where that is not the job."""
        return self.process.monitor if isinstance(self.process, ForkedProcess) else self.process

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the process and whatever it started."""
        _kill_tree(self.process)
        self.process.wait()
        for child in psutil.Process().children():  # a job adopts the orphans of its engines
            with suppress(psutil.Error):
                if child.environ().get(OWNER_VARIABLE) == self.id:
                    _kill_tree(child)
                    child.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()

    def send_request(self, method: str, timeout_s: float | None = None, **arguments: Any) -> Any:
        """The result of a `Service` method. With no `timeout_s`, it must keep making progress."""
        with suppress(BrokenPipeError):  # a dead process shows as an empty reply
            self.requests.write(to_json([method, arguments]) + b"\n")
            self.requests.flush()
        self._wait_for_reply(method, timeout_s)
        line = self.replies.readline()
        if not line.endswith(b"\n"):
            raise self._describe_exit()
        status, result = json.loads(line)
        if status == "unsupported":
            raise Unsupported(result)
        if status == "out of memory":
            raise self._create_memory_error(
                f"the engine ran out of memory ({result.strip(': ')[:200]})"
            )
        if status == "failed" and GPU_OUT_OF_MEMORY.search(result):
            raise self._create_failure(self._describe_gpu_shortage(result))
        if status == "failed":
            cause = " ".join(result.split())[:500]
            full = any(os.strerror(number) in cause for number in DISK_FULL_ERRNOS)
            raise self._create_failure(f"{cause.rstrip('.')}. {DISK_FULL_FIX}" if full else cause)
        return result

    def build_setup(self, artifact: Artifact) -> Setup:
        """The artifact's setup, with this process's thread count and its name for the GPU."""
        device = "cuda" if self.gpu_monitor else artifact.setup.device
        return replace(artifact.setup, threads=self.threads, device=device)

    def load(self, path: Path | None = None, adapter: Path | None = None) -> None:
        """Load the runner's model and any draft. `path` stands in for the target's.

        `adapter` is applied unmerged, to a model that will judge outputs.
        """
        target, *draft = [
            {"engine": artifact.engine, "path": artifact.path, "setup": self.build_setup(artifact)}
            for artifact in self.runner.artifacts
        ]
        target["path"] = path or target["path"]
        self.loaded = self.send_request(
            "load",
            target=target,
            draft=draft[0] if draft else None,
            speculation=self.runner.speculation,
            packages=self.runner.environment.packages,
        )
        if isinstance(self.process, ForkedProcess):
            self.loaded["load_s"] += self.process.import_s
        if adapter:
            self.send_request("attach_adapter", path=adapter)
        if self.gpu_monitor:
            self.gpu_monitor.identify_engine(self.process)

    def _wait_for_reply(self, method: str, timeout_s: float | None) -> None:
        stall_timeout_s = min(IDLE_TIMEOUT_S, self.job.call_timeout_s)
        watchdog = Watchdog(self.process, self.job.log, stall_timeout_s)
        while not select.select([self.replies], [], [], timeout_s or min(5, stall_timeout_s / 2))[
            0
        ]:
            if waited_s := timeout_s or watchdog.get_stall_s():
                self.close()
                missing = "answer to" if timeout_s else "progress in"
                raise self._create_failure(
                    f"the engine hung: no {missing} {method} in {round(waited_s, 1):g} s"
                )

    def _describe_gpu_shortage(self, message: str) -> str:
        monitor, failed = self.gpu_monitor, FAILED_ALLOCATION.search(message)
        if not monitor:
            return "the GPU ran out of memory"
        monitor.identify_engine(self.process)
        request_mb = float(failed[1]) * 1024 ** ("KMG".index(failed[2]) + 1) / 1e6 if failed else 0
        # While loading, the weights that are still on disk are needed too.
        files = self.runner.target.path.glob("*.safetensors")
        is_export = self.runner.target.path != self.runner.target.source
        weights_mb = sum(file.stat().st_size for file in files) / 1e6 if is_export else 0
        needed_mb = max((monitor.read_memory_mb() or 0) + request_mb, weights_mb)
        others = f", of which others held {monitor.earlier_bytes / 1e6:,.0f}"
        return (
            f"the GPU ran out of memory: this needs at least {needed_mb:,.0f} MB, and the "
            f"{monitor.gpu.name} has {monitor.gpu.memory_mb:,}{others}. Use a smaller batch_size, "
            "fewer tokens or a narrower precision"
        )

    def _describe_exit(self) -> Exception:
        code = self.process.wait()
        if code == -signal.SIGKILL:
            cause = "the engine was killed (SIGKILL), most likely for lack of memory"
            return self._create_memory_error(cause)
        if code is not None and code < 0:
            return self._create_failure(f"the engine crashed ({signal.Signals(-code).name})")
        return self._create_failure(f"the engine exited with status {code}")

    def _create_memory_error(self, cause: str) -> Exception:
        """While a retry is left this fails the job. After that it fails only the cell."""
        if self.job.retries_left > 0:
            return UserError(f"{cause}. The job will be tried again with more.")
        return self._create_failure(cause)

    def _create_failure(self, cause: str) -> EngineFailure:
        return EngineFailure(f"{cause.rstrip('.')}. See {self.job.log}")


def _check_environment(environment: Environment, job: Job) -> None:
    """Raise why a managed environment is absent, if it is."""
    if environment.is_managed and not is_reusable(Path(str(environment.python)).parents[1]):
        failure_file = job.get_environment_failure_file(environment.key)
        if failure_file.exists():
            raise EngineFailure(failure_file.read_text(encoding="utf-8"))
        raise EngineFailure(
            f"{environment.python} is missing. Run the sweep again. On a cluster, set "
            "GENSWEEP_ENVIRONMENTS to a directory that the nodes share."
        )


def _kill_tree(root: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
