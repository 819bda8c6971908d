"""Speculative decoding on a sweep's artifacts, outside a sweep."""

import shutil
import sys
import tempfile
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding
from gensweep.runtime.builder import build_environment
from gensweep.runtime.selector import EnvironmentRequest, EnvironmentSelector
from gensweep.runtime.worker_process import Worker
from gensweep.specs.job import Job
from gensweep.specs.targets import Artifact, Environment, Export, Runner, Speculation
from gensweep.store.cache import read_record


def _read_artifact(path: Path, role: str) -> Artifact:
    export = read_record(path.parent, Export)
    setup = replace(export.setup, role=role, threads=0)
    return Artifact(path.parent, export.engine, Environment(), setup, export.source, False, Path())


def load_speculative(
    target: str | Path,
    draft: str | Path | None = None,
    max_draft: int = 8,
    ngram: bool = True,
    threads: int | None = None,
) -> Callable[..., Tokens]:
    """A function `generate(ids, max_new_tokens, **decoding)` that returns the new token ids.

    `target` and `draft` are `artifact` directories in the cache, as the report gives them.
    `decoding` takes temperature, top_k, top_p, repetition_penalty and seed. As in a sweep, the
    models run in a child process with their engines' environment. It ends with the function.
    """
    model = _read_artifact(Path(target), "target")
    drafter = _read_artifact(Path(draft), "draft") if draft else None
    engines = (model.engine, drafter.engine) if drafter else (model.engine,)
    selector = EnvironmentSelector()
    environment = selector.select(EnvironmentRequest(engines, model.setup.device.partition(":")[0]))
    if build := selector.builds.get(environment):
        build_environment(build, partial(print, file=sys.stderr))
    runner = Runner(model, Speculation(drafter, max_draft, ngram, False, environment))
    log_directory = Path(tempfile.mkdtemp(prefix="gensweep-"))
    job = Job(log_directory / "engine.log", sys.stderr, log_directory, [])
    # The child is killed when the thread that started it ends, and the caller's thread may end
    # first. One thread also serializes concurrent calls.
    owner = ThreadPoolExecutor(1)
    worker = owner.submit(Worker, runner, job, threads).result()

    def generate(ids: Tokens, max_new_tokens: int, **decoding: Any) -> Tokens:
        request: dict[str, Any] = {
            "prompts": [list(map(int, ids))],
            "decoding": Decoding(max_new_tokens, **decoding),
        }
        return list(owner.submit(worker.send_request, "generate", **request).result()["outputs"][0])

    weakref.finalize(generate, worker.close)
    owner.submit(worker.load).result()
    weakref.finalize(generate, shutil.rmtree, log_directory, ignore_errors=True)
    return generate
