"""From a new adapter to a ready engine. A sweep times this, and a shipped directory runs it."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from gensweep.core.errors import UserError
from gensweep.core.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from gensweep.runtime.supervisor import Supervisor
from gensweep.runtime.worker_process import Worker
from gensweep.specs.targets import Environment, Runner

SHARED_MEMORY = Path("/dev/shm")
# 16-bit weights double when they are merged, and an exporter may write two more copies.
SCRATCH_SIZE_RATIO = 6


def get_refresh_refusal(runner: Runner) -> str | None:
    """Why `runner` cannot take a new adapter, or None."""
    target, *drafts = runner.artifacts
    if runner.server:
        return "gensweep refreshes the weights of engines, not of servers"
    if target.supplied:
        return "a supplied `artifact` has no recipe that a refresh could apply"
    if any(draft.source == target.source for draft in drafts):
        return "a refresh would leave a draft of the model itself with the old weights"
    return None


class Refresher:
    """Applies adapters to the supervisor's worker. A restarted worker has the artifact's weights.

    Other engines than torch export in a second process, which keeps its imports between refreshes.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.runner = supervisor, supervisor.runner
        self.exporters: dict[Environment, Worker] = {}
        self.loaded_files = ExitStack()  # an engine may read its artifact at any time

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the exporting processes, and delete the latest artifact."""
        while self.exporters:
            self.exporters.popitem()[1].close()
        self.loaded_files.close()

    def apply_adapter(self, adapter: Path) -> None:
        """After `UserError` or `Unsupported` for an invalid `adapter`, no weight has changed."""
        target, base = self.runner.target, self.runner.base
        _check_adapter_files(adapter, target.setup.model.allow_pickle)
        with self.supervisor.use_worker() as worker, ExitStack() as stack:
            assert isinstance(worker, Worker) and base
            if target.engine == "torch" and worker.send_request(
                "swap_adapter", base=base, adapter=adapter
            ):
                return
            scratch = TemporaryDirectory(prefix="gensweep-refresh-", dir=_select_scratch_root(base))
            worker.load(self._export_adapter(worker, adapter, Path(stack.enter_context(scratch))))
            self.loaded_files.close()
            self.loaded_files = stack.pop_all()

    def write_placeholder_adapter(self, directory: Path) -> None:
        """Write an adapter that fits the model and changes no output."""
        with self.supervisor.use_worker() as worker:
            assert isinstance(worker, Worker)
            self._get_exporter(worker, self.runner.environment).send_request(
                "write_placeholder_adapter",
                base=self.runner.base,
                target=directory,
                setup=self.runner.target.setup,
            )

    def _export_adapter(self, worker: Worker, adapter: Path, scratch: Path) -> Path:
        """What the engine should load: a new artifact, or the merged model if it needs none."""
        target, merged, artifact = self.runner.target, scratch / "merged", scratch / "artifact"
        setup = worker.build_setup(target)
        self._get_exporter(worker, self.runner.environment).send_request(
            "merge_adapter",
            base=self.runner.base,
            adapter=adapter,
            tokenizer=target.source,
            target=merged,
            setup=setup,
        )
        artifact.mkdir()
        exporter = self._get_exporter(worker, target.export_environment or self.runner.environment)
        exporter.send_request(
            "reexport",
            engine=target.engine,
            source=merged,
            target=artifact,
            previous=target.path,
            setup=setup,
        )
        if not any(artifact.iterdir()):
            return merged
        shutil.rmtree(merged)
        return artifact

    def _get_exporter(self, worker: Worker, environment: Environment) -> Worker:
        if self.runner.target.engine == "torch":
            return worker
        if environment not in self.exporters:
            runner = Runner(replace(self.runner.target, environment=environment))
            self.exporters[environment] = Worker(runner, worker.job, worker.threads)
        return self.exporters[environment]


def _check_adapter_files(adapter: Path, allow_pickle: bool) -> None:
    weights = ADAPTER_WEIGHTS if allow_pickle else ADAPTER_WEIGHTS[:1]
    for names in ((ADAPTER_CONFIG,), weights):
        if not any((adapter / name).is_file() for name in names):
            raise UserError(
                f"{adapter} has no {names[0]}. Name a directory that peft's save_pretrained wrote."
            )


def _select_scratch_root(base: Path) -> Path | None:
    """Shared memory if it has room, and otherwise None for the usual temporary directory."""
    files = [*base.glob("*.safetensors"), *base.glob("*.bin")]
    required_bytes = SCRATCH_SIZE_RATIO * sum(file.stat().st_size for file in files)
    has_room = SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > required_bytes
    return SHARED_MEMORY if has_room else None
