"""Starting a run: plan it, tell the user what it will do, and write its job files."""

import json
import os
import sys
import time
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from gensweep.config.load import load_config
from gensweep.config.sweep import Measure
from gensweep.core.formatting import escape_controls
from gensweep.measure.progress import start_progress
from gensweep.measure.rivals import write_groups
from gensweep.measure.work import Work, count_pending_work
from gensweep.plan.fingerprints import fingerprints_by_root
from gensweep.plan.graph import get_jobs_directory
from gensweep.plan.options import RunOptions
from gensweep.plan.servers import estimate_endpoint_requests
from gensweep.plan.sweep import PlannedSweep, plan_sweep
from gensweep.runtime.forking import share_fork_servers
from gensweep.specs.job import FORCED_MARKER, SETTINGS
from gensweep.store.cache import (
    REMOVABLE_STAGES,
    compute_digest,
    discard_writes,
    translate_write_errors,
    write_atomically,
)

STEPS = {
    "download_model": "downloads",
    "build_environment": "environments",
    "prepare_model": "prepared models",
    "export_artifact": "exports",
    "measure_quality": "quality checks",
    "score_records": "scorings",
}
RESUME_FORCED_S = 12 * 3600  # so that a nightly job never resumes that of the night before
_held_locks: list[FileLock] = []  # until this process ends


def _print_status(message: str) -> None:
    print(escape_controls(message), file=sys.stderr, flush=True)


def acquire_sweep_lock(directory: Path) -> None:
    """Become the one run of this sweep. Unlike Snakemake's lock, this one ends with its holder."""
    _held_locks.append(lock := FileLock(directory / "lock"))
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            _print_status("Waiting for another run of this sweep to end.")
            lock.acquire()


def _add_outdated(options: RunOptions, marker: Path, dry_run: bool) -> RunOptions:
    """A forced run that was interrupted keeps the timings that it has made."""
    with suppress(OSError, ValueError):
        earlier, status = frozenset(json.loads(marker.read_bytes())), marker.stat()
        is_resumed = options.forced == earlier and time.time() - status.st_mtime < RESUME_FORCED_S
        if is_resumed or not options.forced:
            return replace(options, outdated=earlier, forced_since_ns=status.st_mtime_ns)
    if not options.forced:
        return options
    write_atomically(marker, json.dumps(sorted(options.forced)).encode())
    # The file server's clock, which also dates the timings.
    since_ns = time.time_ns() if dry_run else marker.stat().st_mtime_ns
    return replace(options, outdated=options.forced, forced_since_ns=since_ns)


def mark_forced_run_complete(directory: Path) -> None:
    """After --until, the marker still outdates later timings, but is no run to resume."""
    with suppress(OSError, ValueError):
        marker = directory / FORCED_MARKER
        status, names = marker.stat(), json.loads(marker.read_bytes())
        write_atomically(marker, json.dumps([*names, "(complete)"]).encode())
        os.utime(marker, ns=(status.st_atime_ns, status.st_mtime_ns))


def start_sweep(config_file: Path, options: RunOptions, dry_run: bool) -> PlannedSweep:
    """Plan the sweep in `config_file`, and write its job files."""
    config = load_config(config_file)
    directory = get_jobs_directory(config.name)
    if not dry_run:
        acquire_sweep_lock(directory)
    with discard_writes() if dry_run else nullcontext():
        options = _add_outdated(options, directory / FORCED_MARKER, dry_run)
        sweep = plan_sweep(config, config_file, options)
    sweep.graph.mark_pending(options.forced)
    cells = [one.cell for one in sweep.plan.listings]
    work = count_pending_work(cells, config.confirm) if sweep.last.pending else Work()
    endpoint_requests = estimate_endpoint_requests(config, sweep.plan.listings)
    _print_plan(sweep, len({cell.trial.timing for cell in cells if cell.trial}), work["timing"])
    for url, count in endpoint_requests.items():
        cap = config.measure.max_endpoint_requests
        _print_status(f"  about {count:,} requests go to {url}, and at most {cap:,}")
    if dry_run:
        sweep.graph.publish_in_memory()
    else:
        with translate_write_errors(sweep.plan.directory):
            sweep.graph.write()
            settings = {
                "call_timeout_s": config.measure.call_timeout,
                "max_endpoint_requests": config.measure.max_endpoint_requests,
            }
            write_atomically(directory / SETTINGS, json.dumps(settings).encode())
            for counter in directory.glob("*.requests"):
                counter.unlink()
            start_progress(directory, work)
            # Without confirm rounds, or with a target of the user's, the survey is no screening.
            is_screening = config.confirm and config.measure.target_ci == Measure().target_ci
            write_groups(directory, cells if is_screening else [])
            _register_entries(sweep)
        if not options.cluster:
            share_fork_servers()
    return sweep


def _print_plan(sweep: PlannedSweep, timings: int, to_time: int) -> None:
    plan, jobs = sweep.plan, sweep.graph.jobs.values()
    if not sweep.last.pending:
        _print_status(f"{plan.name} is up to date: {plan.directory / 'report.html'}")
        return
    unsupported = sum(bool(one.cell.unsupported) for one in plan.listings)
    refused = f", {unsupported} of them unsupported" if unsupported else ""
    _print_status(
        f"{plan.name}: {len(plan.listings)} cell{'s' * (len(plan.listings) > 1)}{refused}"
    )
    for failure in dict.fromkeys(one.cell.failure for one in plan.listings if one.cell.failure):
        _print_status(f"error: {failure}")
    for warning in sweep.warnings:
        _print_status(f"warning: {warning}")
    counts = Counter((job.stage, job.pending) for job in jobs)
    rows = [(label, counts[stage, True], counts[stage, False]) for stage, label in STEPS.items()]
    for label, pending, cached in [*rows, ("timings", to_time, timings - to_time)]:
        if pending or cached:
            _print_status(f"  {label:<16}{pending:>5} to do{cached:>6} cached")


def _register_entries(sweep: PlannedSweep) -> None:
    """Tell the cache what this sweep uses, so that `gensweep clean` spares it."""
    jobs = [job for job in sweep.graph.jobs.values() if job.stage in REMOVABLE_STAGES]
    uses = sorted(f"{job.stage}/{entry.name}" for job in jobs for entry in job.entries or ())
    # Entries that the config names by path, as an `artifact:` or a model, belong to it too.
    named = (path.resolve() for path in fingerprints_by_root)
    inside = (p.relative_to(sweep.cache_dir) for p in named if p.is_relative_to(sweep.cache_dir))
    uses += sorted("/".join(path.parts[:2]) for path in inside)
    sweep.plan.directory.mkdir(parents=True, exist_ok=True)
    from_cache = os.path.relpath(sweep.plan.directory, sweep.cache_dir)
    claim = {"results": str(sweep.plan.directory), "from_cache": from_cache, "uses": uses}
    file = sweep.cache_dir / "sweeps" / f"{compute_digest(claim['results'])}.json"
    write_atomically(file, json.dumps(claim).encode())
