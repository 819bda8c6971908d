"""Timing a server under load: in a closed loop of users, or at a Poisson rate."""

import math
import random
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise
from statistics import median

import numpy as np

from gensweep.core.errors import EngineFailure
from gensweep.core.records import Call, LoadPoint, Sequence
from gensweep.measure.capacity import CONCURRENCY_LADDER, create_rate_ladder, search_capacity
from gensweep.measure.load_limits import (
    count_required_requests,
    describe_client_overload,
    list_requests,
)
from gensweep.measure.server_caller import ServerCaller
from gensweep.runtime.server_worker import check_replies
from gensweep.specs.cells import Load

MIN_REQUESTS = 60  # the least that supports a 95th percentile
PILOT_REQUESTS = 16  # of a search's short runs, and of a confirm round
REQUESTS_PER_USER = 4
MAX_WINDOWS, MIN_WINDOW_REQUESTS = 8, 20  # smaller windows are correlated, and too sure
PLAIN_CONCURRENCY = 4  # of the untimed pass, where the load gives none


def count_timed_requests(load: Load, users: int, is_full: bool, requested: int | None) -> int:
    """`users` is about how many requests are in flight. `requested` is measure.requests."""
    if not is_full:
        return max(PILOT_REQUESTS, users * (1 if load.kind == "concurrency" else 2))
    # A search has to prove its tail, and its sample leaves room for one outlier.
    required = count_required_requests(load.constraints, miss_count=int(load.value is None))
    return requested or max(MIN_REQUESTS, REQUESTS_PER_USER * users, required)


class LoadRunner:
    """Runs the load points of one cell."""

    def __init__(self, caller: ServerCaller, load: Load, report: Callable[[str], None]) -> None:
        self.caller, self.load, self.report = caller, load, report
        self.latency_s = 0.0  # of a request on an idle server

    def run_survey(self) -> list[LoadPoint]:
        """The cell's points. The last is the one that its row describes."""
        load = self.load
        is_fixed_concurrency = load.kind == "concurrency" and load.value
        self.caller.send_plain_prompts(
            int(load.value or 0) if is_fixed_concurrency else PLAIN_CONCURRENCY
        )
        self.warm_up()
        if load.value:
            points = [self.run_point(load.value, is_full=True)]
        else:
            is_rate = load.kind == "request_rate"
            ladder = create_rate_ladder(self.latency_s) if is_rate else CONCURRENCY_LADDER
            points = search_capacity(self.run_point, ladder, load.constraints)
        if overload := describe_client_overload(points[-1]):
            raise EngineFailure(f"{overload}. Lower the load, or give the client cores of its own")
        return points

    def warm_up(self) -> None:
        """Time a few requests one by one."""
        rows = [index % len(self.caller.prompts) for index in range(3)]
        sequences = self.caller.send_prompts(rows, is_tagged=True, concurrency=1).call.sequences
        if all(sequence.error for sequence in sequences):
            check_replies(sequences)
        self.latency_s = median(one.seconds or 0 for one in sequences if not one.error)

    def run_point(self, value: float, is_full: bool) -> LoadPoint:
        """One run, which is retaken once if other load disturbed it."""
        point = self._run_once(value, is_full)
        if point.windows[0].disturbed:
            point = self._run_once(value, is_full)
        if self.load.value is None:
            unit = "users" if self.load.kind == "concurrency" else "requests/s"
            self.report(f"  {'confirming run' if is_full else 'short run'} at {value:g} {unit}")
        return point

    def _run_once(self, value: float, is_full: bool) -> LoadPoint:
        caller, is_closed = self.caller, self.load.kind == "concurrency"
        users = int(value) if is_closed else math.ceil(value * self.latency_s)
        count = count_timed_requests(self.load, users, is_full, caller.measure.requests)
        # Untimed requests before and after keep the load steady around the timed ones.
        margin = users if is_closed else 2 + 2 * users
        rng, total = random.Random(0), count + 2 * margin
        order = rng.sample(range(len(caller.prompts)), len(caller.prompts))
        rows = [order[index % len(order)] for index in range(total)]
        if is_closed:
            exchange = caller.send_prompts(rows, is_tagged=True, concurrency=int(value))
        else:
            due_times_s = draw_arrival_times(total, value, rng)
            exchange = caller.send_prompts(rows, is_tagged=True, due_times_s=due_times_s)
        call, timed = exchange.call, slice(margin, margin + count)
        if is_full:
            if all(sequence.error for sequence in call.sequences[timed]):
                check_replies(call.sequences[timed])
            caller.timed_outputs = list(filter(None, exchange.outputs[timed]))
        lag_s = float(np.percentile([one.lag_s for one in call.sequences[timed]], 95))
        return LoadPoint(
            load=value,
            windows=split_windows(call, timed, max(MIN_WINDOW_REQUESTS, 4 * margin // 3)),
            client_lag_s=max(lag_s, exchange.client_lag_s),
            backlog_growth=0 if is_closed else measure_backlog_growth(call.sequences[timed], value),
        )


def draw_arrival_times(count: int, rate: float, rng: random.Random) -> list[float]:
    """Exponential gaps, scaled so that their mean is exactly 1 ÷ `rate`."""
    times = list(accumulate((rng.expovariate(1) for _ in range(count - 1)), initial=0.0))
    return [time * (count - 1) / rate / times[-1] for time in times]


def split_windows(run: Call, timed: slice, min_request_count: int) -> list[Call]:
    """Consecutive windows of the run's steady part. Neighbouring requests share a queue and a
    batch, and windows hardly do, so intervals come from the spread between windows."""
    requests, count = run.sequences, timed.stop - timed.start
    arrivals = np.sort([one.due_s + time for one in requests for time in one.token_times_s or ()])
    window_count = max(1, min(MAX_WINDOWS, count // min_request_count))
    starts = [timed.start + count * index // window_count for index in range(window_count)]
    edges_s = [*(requests[index].due_s for index in starts), requests[-1].due_s]
    token_counts = np.diff(np.searchsorted(arrivals, edges_s))
    if not token_counts.all() and window_count > 1:
        return split_windows(run, timed, 2 * min_request_count)
    return [
        replace(
            run,
            started_s=run.started_s + start_s,
            seconds=max(end_s - start_s, 1e-6),
            sequences=requests[first:last],
            arrived_tokens=max(1, int(token_counts[index])),
            round=index,
        )
        for index, ((first, last), (start_s, end_s)) in enumerate(
            zip(pairwise([*starts, timed.stop]), pairwise(edges_s), strict=True)
        )
    ]


def measure_backlog_growth(requests: list[Sequence], rate: float) -> float:
    """How many requests the queue gained from the first third to the last, by Little's law,
    ÷ what chance allows: n Poisson arrivals vary by √n."""
    latencies = [request.seconds or 0 for request in requests if not request.error]
    if not (third := len(latencies) // 3):
        return 0
    growth = rate * (median(latencies[-third:]) - median(latencies[:third]))
    return growth / (1.5 * math.sqrt(2 * third))


def time_load_round(caller: ServerCaller, load: Load, value: float) -> list[Call]:
    """A finalist's calls in one confirm round."""
    runner = LoadRunner(caller, replace(load, value=value), print)
    runner.warm_up()
    point = runner.run_point(value, is_full=False)
    if overload := describe_client_overload(point):
        raise EngineFailure(overload)
    if all(request.error for request in list_requests(point)):
        check_replies(list_requests(point))
    return point.windows
