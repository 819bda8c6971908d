"""Rerun each group's baseline and best candidates in fresh, alternating processes."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from gensweep.analysis.finalists import is_far_behind, select_finalists
from gensweep.analysis.result import Result, group_results
from gensweep.analysis.survey import Survey
from gensweep.config.sweep import Measure
from gensweep.core.errors import EngineFailure, Unsupported
from gensweep.core.machine import get_machine
from gensweep.core.records import Call, Round
from gensweep.measure.prefixes import can_truncate, derive_calls, get_family_key, is_derived
from gensweep.measure.progress import report_progress
from gensweep.measure.readiness import load_batches
from gensweep.measure.rounds import ROUNDS, shuffle_finalists
from gensweep.measure.trial import time_trial_round
from gensweep.measure.work import Work, count_round_work
from gensweep.runtime.supervisor import Supervisor
from gensweep.specs.job import Job, Manifest
from gensweep.specs.stages import ConfirmationSpec
from gensweep.store.cache import (
    build_entry,
    compute_digest,
    get_entry_path,
    read_entry,
    select_attempt,
)
from gensweep.store.code_digest import digest_modules

Outcome = tuple[list[Call], bool] | EngineFailure | Unsupported


def confirm_winners(spec: ConfirmationSpec, job: Job) -> Manifest:
    """Store each round of each group. One process serves all of a runner's groups in a round."""
    results = Survey(spec.gate, spec.price_per_hour).build_results(spec.cells)
    by_group = {group[0].cell.group: group for group in group_results(results)}
    groups = [chosen for group in by_group.values() if (chosen := select_finalists(group))]
    code = digest_modules("stages.confirm_winners")
    directories = [  # new timings get new rounds
        get_entry_path(
            spec.cache_dir, "confirm_winners", "finalists", code, [r.measurement for r in group]
        )
        for group in groups
    ]
    entries_by_cell: dict[str, list[Path]] = defaultdict(list)
    work: Work | None = None
    for number in range(ROUNDS):
        start = time.perf_counter()
        entries = [select_attempt(directory / f"round-{number}") for directory in directories]
        for entry, group in zip(entries, groups, strict=True):
            for result in _add_repriced(group, by_group[group[0].cell.group]):
                entries_by_cell[result.cell.id].append(entry)
        missing = {e: group for e, group in zip(entries, groups, strict=True) if not read_entry(e)}
        outcomes = _run_round(list(missing.values()), number, spec, job)
        for entry, group in missing.items():
            build_entry(entry, partial(_build_round, group, outcomes), retry=False)
        if missing:
            work = count_round_work(spec.cells, set(by_group)) if work is None else Work()
            left_s = (ROUNDS - number - 1) * (time.perf_counter() - start)
            report_progress(job, work, f"Confirmed round {number + 1} of {ROUNDS}", own_s=left_s)
    all_entries = {entry for entries in entries_by_cell.values() for entry in entries}
    return Manifest(sorted(all_entries), rounds=entries_by_cell)


def _add_repriced(finalists: list[Result], group: list[Result]) -> list[Result]:
    """A variant that differs from a finalist only in its price has that finalist's rounds."""
    rates = {result.trial.measurement: result.rate for result in finalists}
    repriced = [r for r in group if r.ok and rates.get(r.trial.measurement, r.rate) != r.rate]
    return finalists + repriced


def _run_round(
    groups: list[list[Result]], number: int, spec: ConfirmationSpec, job: Job
) -> dict[str, Outcome]:
    by_runner: dict[str, dict[str, Result]] = defaultdict(dict)
    for result in (result for group in groups for result in group):
        by_runner[compute_digest(result.cell.runner)][result.trial.measurement] = result
    leaders = {
        r.trial.measurement for group in groups for r in group if not is_far_behind(r, group)
    }
    outcomes: dict[str, Outcome] = {}
    for key in shuffle_finalists(sorted(by_runner), number):
        finalists = sorted(by_runner[key].values(), key=lambda r: -r.trial.decoding.max_new_tokens)
        with Supervisor(finalists[0].cell.runner, job) as supervisor:
            timer = _RoundTimer(supervisor, spec.measure, number)
            for result in finalists:
                measurement = result.trial.measurement
                try:
                    outcomes[measurement] = timer.time_finalist(result, measurement in leaders)
                except (EngineFailure, Unsupported) as failure:
                    outcomes[measurement] = failure
    return outcomes


@dataclass
class _RoundTimer:
    """One process's part of a round. It takes the cells with the most new tokens first."""

    supervisor: Supervisor
    measure: Measure
    number: int
    family_calls: dict[str, list[Call]] = field(default_factory=dict)

    def time_finalist(self, result: Result, is_leader: bool) -> tuple[list[Call], bool]:
        trial, runner, family = result.trial, result.cell.runner, get_family_key(result.trial)
        if any(map(is_derived, result.timing.calls)):  # the survey found that the two agree
            longer = self.family_calls.get(family, [])
            if derived := derive_calls(longer, trial.decoding.max_new_tokens):
                return derived, False
        self.supervisor.select_trials([trial])
        is_brief = not is_leader and can_truncate(runner, trial, result.timing.timed)
        with self.supervisor.use_worker() as worker:
            calls, disturbed = time_trial_round(
                worker,
                trial,
                load_batches(trial, runner),
                self.measure,
                result.timing,
                self.number,
                is_brief,
            )
        if not disturbed and can_truncate(runner, trial, calls):
            self.family_calls[family] = calls
        return calls, disturbed


def _build_round(group: list[Result], outcomes: dict[str, Outcome], _: Path) -> Round:
    calls, failures, disturbed = {}, {}, False
    for key in (result.trial.measurement for result in group):
        outcome = outcomes[key]
        if isinstance(outcome, Exception):
            failures[key] = str(outcome)
        else:
            calls[key] = outcome[0]
            disturbed |= outcome[1]
    return Round(get_machine(), calls, failures, disturbed)
