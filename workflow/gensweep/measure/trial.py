"""Timing one trial on any target: in the survey, and in a confirm round."""

from collections.abc import Callable
from typing import Any

from gensweep.config.sweep import Measure
from gensweep.core.records import Call, Timing
from gensweep.measure.batches import Batch
from gensweep.measure.caller import Caller
from gensweep.measure.load import LoadRunner, time_load_round
from gensweep.measure.prefixes import PrefixReplay
from gensweep.measure.rounds import time_round
from gensweep.measure.schedule import Schedule
from gensweep.measure.server_caller import ServerCaller
from gensweep.runtime.server_worker import ServerWorker
from gensweep.runtime.worker_process import Worker
from gensweep.specs.cells import Trial


def _create_caller(
    worker: Worker | ServerWorker, trial: Trial, batches: list[Batch], measure: Measure
) -> Caller | ServerCaller:
    if isinstance(worker, ServerWorker):
        return ServerCaller(worker, trial, batches, measure)
    return Caller(worker, batches, measure)


def survey_trial(
    worker: Worker | ServerWorker,
    trial: Trial,
    batches: list[Batch],
    measure: Measure,
    report: Callable[[str], None],
    derived: list[Call],
    losing_rate: float | None,
) -> dict[str, Any]:
    """The fields of `Timing` that come from the calls. `derived` are those of a longer cell."""
    caller = _create_caller(worker, trial, batches, measure)
    fields: dict[str, Any]
    if isinstance(caller, ServerCaller) and trial.load:
        points = LoadRunner(caller, trial.load, report).run_survey()
        timed = [window for point in points for window in point.windows]
        fields = {"calls": points[-1].windows, "load_points": points}
    else:
        if isinstance(caller, ServerCaller) and caller.uses_tags:
            caller.send_plain_prompts(trial.batch_size)
        schedule = Schedule(PrefixReplay(caller, derived), losing_rate)
        schedule.run_survey(len(batches), measure)
        timed = schedule.timed
        fields = {"calls": schedule.calls, "stopped_narrow": schedule.stopped_narrow}
    fields["outputs"], fields["other_outputs"] = caller.list_outputs()
    monitor = caller.monitor
    return fields | {"disturbed": monitor.is_disturbed(timed), "peak_vram_mb": monitor.peak_vram_mb}


def time_trial_round(
    worker: Worker | ServerWorker,
    trial: Trial,
    batches: list[Batch],
    measure: Measure,
    survey: Timing,
    number: int,
    is_brief: bool,
) -> tuple[list[Call], bool]:
    """A finalist's calls, and whether they were disturbed."""
    caller = _create_caller(worker, trial, batches, measure)
    if isinstance(caller, ServerCaller) and trial.load:
        calls = time_load_round(caller, trial.load, survey.load_points[-1].load)
    else:
        calls = time_round(
            caller, survey.calls, number, worker.runner.target.setup.compile, is_brief
        )
    return calls, caller.monitor.is_disturbed(calls)
