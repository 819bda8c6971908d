"""Alternating variants call by call, for gaps smaller than a machine's drift over a minute."""

import sys
from collections import defaultdict
from contextlib import ExitStack, chdir
from pathlib import Path
from typing import Any

from benchmarks.harness import SURVEY_ONLY, WORK, time_sweep
from gensweep.config.load import load_config
from gensweep.config.sweep import Measure
from gensweep.core.records import Call
from gensweep.measure.caller import Caller
from gensweep.measure.readiness import load_batches
from gensweep.plan.options import RunOptions
from gensweep.plan.sweep import plan_sweep
from gensweep.runtime.worker_process import Worker
from gensweep.specs.cells import CellMetadata
from gensweep.specs.job import Job

WARMUP_TOKENS = 3  # before every call, since idle weights may have been paged out


def plan_exported(name: str, config: dict[str, Any]) -> list[CellMetadata]:
    """The cells of a sweep whose artifacts and prompts are ready, and that has timed nothing."""
    stages = "build_environment", "export_artifact", "encode_prompts"
    time_sweep(name, config | SURVEY_ONLY, "--until", *stages)
    with chdir(WORK):
        file = Path(f"{name}.yaml")
        return plan_sweep(load_config(file), file, RunOptions()).plan.listings


def time_interleaved(
    name: str, config: dict[str, Any]
) -> tuple[dict[tuple[str, str], list[Call]], dict[str, dict[str, Any]]]:
    """Calls by variant and workload, and each variant's settings. All stay loaded at once.

    The variants must run at batch size 1, so that each has one process for all workloads.
    """
    listings = plan_exported(name, config)
    job = Job(WORK / "bench.log", sys.stderr, WORK, [])
    workers: dict[str, Worker] = {}
    callers: dict[str, dict[str, Caller]] = defaultdict(dict)
    calls = defaultdict(list)
    with ExitStack() as stack:
        for listing in listings:
            variant, cell = listing.columns["variant"], listing.cell
            if variant not in workers:
                workers[variant] = stack.enter_context(Worker(cell.runner, job))
                workers[variant].load()
            caller = Caller(workers[variant], load_batches(cell.trial, cell.runner), Measure())
            callers[listing.columns["workload"]][variant] = caller
        for worker in workers.values():
            worker.process.suspend()  # or its idle threads might spin beside the next call
        for workload, by_variant in callers.items():
            for batch in range(len(next(iter(by_variant.values())).batches)):
                for variant in list(by_variant)[:: 1 if batch % 2 else -1]:
                    workers[variant].process.resume()
                    by_variant[variant](batch, WARMUP_TOKENS)
                    calls[variant, workload].append(by_variant[variant](batch))
                    workers[variant].process.suspend()
    return calls, {variant: worker.loaded["settings"] for variant, worker in workers.items()}
