"""Keeping a model loaded across requests, and restarting its process after a failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gensweep.core.errors import EngineFailure, Unsupported
from gensweep.runtime.server_worker import ServerWorker
from gensweep.runtime.worker_process import Worker
from gensweep.specs.cells import Trial
from gensweep.specs.job import Job
from gensweep.specs.targets import Runner


@dataclass
class Supervisor:
    """Starts its worker on first use. A failed load is not repeated."""

    runner: Runner
    job: Job
    threads: int | None = None
    adapter: Path | None = None
    # For a server, which sizes its context by them: the longest output for each prompt set.
    new_tokens: dict[Path, int] = field(default_factory=dict)
    worker: Worker | ServerWorker | None = None
    load_failure: EngineFailure | Unsupported | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End the process, so that the next use gets a new one."""
        if self.worker:
            self.worker.close()
        self.worker = None

    def select_trials(self, trials: list[Trial]) -> None:
        """A server starts anew for them, so that no other cell sets its context or its caches."""
        ordered = sorted(trials, key=lambda trial: trial.decoding.max_new_tokens)
        self.new_tokens = {trial.prompts: trial.decoding.max_new_tokens for trial in ordered}
        if self.runner.server:
            self.stop()

    @contextmanager
    def use_worker(self) -> Iterator[Worker | ServerWorker]:
        """The loaded worker. It is stopped if the block fails."""
        if self.load_failure:
            raise self.load_failure
        try:
            if not self.worker:
                self.worker = self._create_worker()
                self.worker.load(adapter=self.adapter)
        except (EngineFailure, Unsupported) as failure:
            self.load_failure = failure
            self.stop()
            raise
        try:
            yield self.worker
        except EngineFailure:
            self.stop()
            raise

    def _create_worker(self) -> Worker | ServerWorker:
        if self.runner.server:
            return ServerWorker(self.runner, self.job, self.threads, self.new_tokens)
        return Worker(self.runner, self.job, self.threads)

    def send_request(self, method: str, timeout_s: float | None = None, **arguments: Any) -> Any:
        """As `Worker.send_request`."""
        with self.use_worker() as worker:
            return worker.send_request(method, timeout_s, **arguments)
