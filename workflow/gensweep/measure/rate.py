"""A cell's rate and its interval, from the calls that count.

Each batch is averaged over its own repeats first, so every prompt weighs the same however often it
ran, and differences between prompts never enter the interval.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from gensweep.core.records import Call
from gensweep.core.statistics import compute_t_half_width

# Sampling that stops once its interval is narrow favours lucky samples, the less so the more there
# are. Widening by 1 + 2 ÷ passes brings the worst simulated coverage from 91% back to 94%.
STOPPING_CORRECTION = 2
MIN_ENERGY_S = 2  # a GPU updates its energy counter about every 0.1 s


def group_by_batch(calls: Iterable[Call]) -> list[list[Call]]:
    """The repeats of each batch."""
    repeats = defaultdict(list)
    for call in calls:
        repeats[call.batch].append(call)
    return list(repeats.values())


def sum_per_pass(calls: Iterable[Call], amount: Callable[[Call], float]) -> float:
    """The total of `amount` over one average pass through the batches."""
    return sum(fmean(map(amount, repeats)) for repeats in group_by_batch(calls))


def compute_tokens_per_s(calls: list[Call]) -> float:
    """Output tokens ÷ wall time."""
    return sum_per_pass(calls, lambda call: call.tokens) / sum_per_pass(
        calls, lambda call: call.seconds
    )


def _select_repeated(calls: list[Call]) -> list[Call]:
    return [call for repeats in group_by_batch(calls) if len(repeats) > 1 for call in repeats]


def compute_pass_rates(
    calls: list[Call], compute_rate: Callable[[list[Call]], float] = compute_tokens_per_s
) -> list[float]:
    """The rate of each pass, over the batches that were repeated."""
    passes = defaultdict(list)
    for call in _select_repeated(calls):
        passes[call.round].append(call)
    return [compute_rate(passes[number]) for number in sorted(passes)]


def compute_log_half_width(calls: list[Call], stopped_narrow: bool) -> float | None:
    """Half the interval's width around the logarithm of tokens/s; None after one pass."""
    rates = compute_pass_rates(calls)
    if len(rates) < 2:
        return None
    batches = [(len(one) > 1, fmean(c.seconds for c in one)) for one in group_by_batch(calls)]
    total_s = sum(seconds for _, seconds in batches)
    repeated, once = (
        [seconds / total_s for is_repeated, seconds in batches if is_repeated == kind]
        for kind in (True, False)
    )
    # Batches that ran once add noise that no pass averages. Its variance grows with a call's time
    # if pauses cause it, and with its square if the machine's speed does. The larger one counts.
    once_variance = max(
        sum(share**power for share in once) / sum(share**power for share in repeated)
        for power in (1, 2)
    )
    spread = sum(repeated) * math.sqrt(1 + len(rates) * once_variance)
    correction = 1 + STOPPING_CORRECTION / len(rates) if stopped_narrow else 1
    # The estimate is a mean of seconds, so its interval must be too: a rare long pause moves both.
    seconds_per_token = [1 / rate for rate in rates]
    return compute_t_half_width(seconds_per_token) / fmean(seconds_per_token) * spread * correction
