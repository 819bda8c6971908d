"""Running a one-cell sweep's jobs one after another, without Snakemake.

Such a sweep is a chain. Starting Snakemake, and a Python for each job, would be most of its time.
"""

import multiprocessing
import runpy
import sys
from pathlib import Path

# Imported once here, so that no fork has to.
import gensweep.stages.aggregate
import gensweep.stages.job_runner
import gensweep.stages.measure_speed  # noqa: F401
from gensweep.core.paths import PIPELINE
from gensweep.launch.start import mark_forced_run_complete, start_sweep
from gensweep.plan.options import RunOptions


def _run_script(stage: str, manifest: Path) -> None:
    log = manifest.parents[1] / "logs" / stage / f"{manifest.stem}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.unlink(missing_ok=True)
    sys.argv[1:] = [str(manifest), str(log), "1"]
    runpy.run_path(str(PIPELINE / "scripts" / f"{stage}.py"), run_name="__main__")


def run_jobs_in_order(config_file: Path, options: RunOptions) -> int:
    """Run the pending jobs until one fails, and return the exit status."""
    graph = start_sweep(config_file, options, dry_run=False).graph
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    for job in graph.jobs.values():
        if job.pending:
            process = context.Process(target=_run_script, args=(job.stage, graph.get_manifest(job)))  # type: ignore[attr-defined]
            process.start()
            process.join()
            if process.exitcode:
                return 1
    mark_forced_run_complete(graph.directory)
    return 0
