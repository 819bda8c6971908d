"""Timing refreshes, as a training loop would see them once their libraries are imported."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from gensweep.config.sweep import Measure
from gensweep.core.records import Call
from gensweep.measure.batches import Batch
from gensweep.measure.caller import Caller
from gensweep.measure.schedule import Schedule
from gensweep.runtime.refresher import Refresher
from gensweep.runtime.supervisor import Supervisor
from gensweep.runtime.worker_process import Worker

MIN_REFRESHES, MAX_REFRESHES = 3, 8


def time_refreshes(
    supervisor: Supervisor, batches: list[Batch], measure: Measure
) -> tuple[list[Call], bool]:
    """The timed refreshes, and whether they were disturbed. The worker has run `batches`."""
    runner = supervisor.runner
    with (
        supervisor.use_worker() as worker,
        Refresher(supervisor) as refresher,
        TemporaryDirectory() as placeholder,
    ):
        assert isinstance(worker, Worker)
        caller = Caller(worker, batches, measure)
        if not runner.adapter:
            refresher.write_placeholder_adapter(Path(placeholder))

        def time_refresh(_: int) -> Call:
            call = Call(0, time.perf_counter() - caller.start, 0, [])
            with caller.monitor.watch_call(call):
                start = time.perf_counter()
                refresher.apply_adapter(runner.adapter or Path(placeholder))
                call.seconds = time.perf_counter() - start
            if runner.target.setup.has_fixed_shapes:
                call.seconds += _time_recompilation(caller)
            return call

        schedule = Schedule(time_refresh)
        schedule.call_warmup()
        for number in range(MAX_REFRESHES):
            has_time = sum(call.seconds for call in schedule.timed) < measure.max_seconds
            if number < MIN_REFRESHES or (has_time and measure.repeats is None):
                schedule.time_pass([0], number)
    return schedule.timed, caller.monitor.is_disturbed(schedule.timed)


def _time_recompilation(caller: Caller) -> float:
    """The seconds that a pass over the batches spends on compiling or capturing them again."""
    seconds = 0.0
    for index in range(len(caller.batches)):
        if (first := caller(index)).compiled:
            seconds += max(0, first.seconds - caller(index).seconds)
    return seconds
