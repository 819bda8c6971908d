"""Time a runner's missing cells in one engine process, saving each as it ends."""

import time
from collections import defaultdict
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import fmean

from gensweep.core.errors import EngineFailure, Unsupported
from gensweep.core.machine import get_machine
from gensweep.core.records import Call, Timing
from gensweep.measure.bandwidth import measure_bandwidth_mb_per_s
from gensweep.measure.batches import Batch
from gensweep.measure.prefixes import can_truncate, derive_calls, get_family_key, is_derived
from gensweep.measure.progress import report_progress
from gensweep.measure.rate import compute_tokens_per_s
from gensweep.measure.readiness import check_runner, load_batches
from gensweep.measure.refresh import time_refreshes
from gensweep.measure.rivals import Rivals
from gensweep.measure.trial import survey_trial
from gensweep.measure.work import Work, estimate_costs
from gensweep.runtime.supervisor import Supervisor
from gensweep.specs.cells import Trial
from gensweep.specs.job import Job
from gensweep.specs.servers import Endpoint
from gensweep.specs.stages import TimingSpec
from gensweep.store.cache import build_entry, read_entry, read_record

MAX_RETAINED_SHARE = 0.05  # of the last cell's peak; an engine that keeps more is restarted
Shape = tuple[int, ...]


def measure_speed(spec: TimingSpec, job: Job) -> None:
    """Store a timing for each trial. A crash fails its cell, and the rest get a new process."""
    missing = [trial for trial in spec.trials if read_entry(trial.timing) is None]
    shapes = {trial.timing: _get_shape(trial, spec) for trial in missing}
    sizes: dict[str, int] = defaultdict(int)
    for trial in missing:
        key, shape = get_family_key(trial), shapes[trial.timing]
        sizes[key] = max(sizes[key], shape[0] * shape[2])
    # Smallest first, so that memory which an engine keeps is seldom more than the next cell needs.
    # Within a family the longest is first, since the others can use its calls.
    missing.sort(key=lambda t: (sizes[key := get_family_key(t)], key, -t.decoding.max_new_tokens))
    with Supervisor(spec.runner, job) as supervisor:
        timer = _Timer(spec, supervisor)
        for trial in missing:
            start, shape = time.perf_counter(), shapes[trial.timing]
            entry = build_entry(trial.timing, partial(timer.time_trial, trial, shape), retry=False)
            if entry.reason:
                outcome, costs = f"{entry.status}: {entry.reason}", None
            else:
                timing = read_record(trial.timing, Timing)
                outcome = _format_rate(timing)
                costs = estimate_costs(timing, time.perf_counter() - start)
            message = f"{_describe_trial(spec, trial, shape)}: {outcome}"
            report_progress(job, Work(timing=1), message, costs)


def _get_shape(trial: Trial, spec: TimingSpec) -> Shape:
    with suppress(Unsupported, EngineFailure):  # raised again, and stored, when the cell is timed
        return tuple(
            map(max, zip(*(b.shape for b in load_batches(trial, spec.runner)), strict=True))
        )
    return 0, 0, 0


def _describe_trial(spec: TimingSpec, trial: Trial, shape: Shape) -> str:
    speculation = spec.runner.speculation
    way = "" if not speculation else " assisted" if speculation.assisted else " speculating"
    lengths = f"{shape[1]}+{shape[2] - shape[1]} tokens" if shape[0] else ""
    if load := trial.load:
        return f"{spec.runner.label}, {load.kind} {f'{load.value:g}' if load.value else 'search'}"
    return f"{spec.runner.label}{way}, {trial.batch_size}×{lengths}"


def _format_rate(timing: Timing) -> str:
    rate = compute_tokens_per_s(timing.timed)
    seconds = [refresh.seconds for refresh in timing.refreshes]
    refresh = f", refresh {fmean(seconds):.2f} s" if seconds else ""
    return f"{rate:.1f} tok/s{refresh}{', disturbed by other load' * timing.disturbed}"


class _Timer:
    """Keeps the engine loaded from one cell to the next."""

    def __init__(self, spec: TimingSpec, supervisor: Supervisor) -> None:
        self.spec, self.supervisor = spec, supervisor
        self.shapes: list[Shape] = []  # that this process has run
        self.loaded_mb = 0.0  # that it held before its first cell
        self.last_peak_mb = 0.0
        self.rivals = Rivals(supervisor.job.directory)
        self.family_calls: dict[str, list[Call]] = {}  # of each family's latest cell
        self.refreshes: list[Call] = []  # that every further cell can use

    def time_trial(self, trial: Trial, shape: Shape, _: Path) -> Timing:
        runner, measure = self.spec.runner, self.spec.measure
        check_runner(runner)
        batches = load_batches(trial, runner)
        device = "" if isinstance(runner.server, Endpoint) else runner.target.setup.device
        bandwidth = measure_bandwidth_mb_per_s(self.spec.cache_dir, device)
        self.supervisor.select_trials([trial])
        self._begin_cell(shape)
        with self.supervisor.use_worker() as worker:
            measured_at = datetime.now(UTC).isoformat(timespec="seconds")
            survey = survey_trial(
                worker,
                trial,
                batches,
                measure,
                self.supervisor.job.print_status,
                self._derive_calls(trial),
                self.rivals.get_losing_rate(trial),
            )
            peak_rss_mb, peak_vram_mb = worker.send_request("read_peaks")
            snippet = worker.send_request("render_snippet", path=runner.target.path)
        self.last_peak_mb = peak_rss_mb or 0
        loaded = worker.loaded
        if trial.times_refresh:
            survey["refreshes"], is_disturbed = self._time_refreshes(batches)
            survey["disturbed"] |= is_disturbed
        timing = Timing(
            measured_at=measured_at,
            machine=get_machine(),
            allocation=self.spec.allocation,
            bandwidth_mb_per_s=bandwidth,
            threads=0 if isinstance(runner.server, Endpoint) else worker.threads,
            settings=loaded["settings"],
            load_s=loaded["load_s"],
            peak_rss_mb=peak_rss_mb,
            peak_vram_mb=max(peak_vram_mb or 0, survey.pop("peak_vram_mb")) or None,
            snippet=snippet,
            versions=loaded["versions"],
            gpu=worker.gpu_monitor.gpu.name if worker.gpu_monitor else None,
            **survey,
        )
        self.rivals.add_rate(trial, compute_tokens_per_s(timing.timed))
        if can_truncate(runner, trial, timing.timed) and not any(map(is_derived, timing.calls)):
            self.family_calls[get_family_key(trial)] = timing.timed
        return timing

    def _time_refreshes(self, batches: list[Batch]) -> tuple[list[Call], bool]:
        if self.refreshes:
            return self.refreshes, False
        try:
            refreshes, is_disturbed = time_refreshes(self.supervisor, batches, self.spec.measure)
        finally:
            self.supervisor.stop()  # so that the next cell times the artifact itself
        if not is_disturbed and not self.spec.runner.target.setup.has_fixed_shapes:
            self.refreshes = refreshes
        return refreshes, is_disturbed

    def _derive_calls(self, trial: Trial) -> list[Call]:
        """From the nearest longer cell, unless the config fixes which calls are made."""
        measure, longer = self.spec.measure, self.family_calls.get(get_family_key(trial), [])
        if measure.repeats or measure.min_seconds or measure.warmup is not None:
            return []
        return derive_calls(longer, trial.decoding.max_new_tokens)

    def _begin_cell(self, shape: Shape) -> None:
        """Make the engine's memory peak this cell's own, by a restart if need be."""
        if self.supervisor.worker:
            kept_mb = (self.supervisor.send_request("begin_cell") or 0) - self.loaded_mb
            covers = all(a >= b for old in self.shapes for a, b in zip(shape, old, strict=True))
            if not covers and kept_mb > MAX_RETAINED_SHARE * self.last_peak_mb:
                self.supervisor.stop()
        if not self.supervisor.worker:
            self.shapes, self.loaded_mb = [], self.supervisor.send_request("begin_cell") or 0
        self.shapes.append(shape)
