"""A cell's speed columns, as pure functions of its calls."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import median

from gensweep.analysis.rollouts import amortize_rate, get_request_rate
from gensweep.core.columns import Row
from gensweep.core.records import Call, Sequence, Timing
from gensweep.core.statistics import compute_p95, is_slowing
from gensweep.measure.load_limits import compute_tpot_s, get_ttft_s
from gensweep.measure.rate import (
    MIN_ENERGY_S,
    compute_log_half_width,
    compute_pass_rates,
    compute_tokens_per_s,
    sum_per_pass,
)


def _compute_medians_ms(values: Iterable[tuple[int, float | None]]) -> list[float]:
    """One value per key, so that a prompt which was repeated weighs no more than another."""
    by_key = defaultdict(list)
    for key, seconds in values:
        if seconds is not None:
            by_key[key].append(1000 * seconds)
    return [median(repeats) for repeats in by_key.values()]


def _compute_prompt_medians(
    calls: list[Call], seconds: Callable[[Sequence], float | None]
) -> list[float]:
    return _compute_medians_ms((s.prompt, seconds(s)) for call in calls for s in call.sequences)


def _measure_decode_phase(call: Call) -> tuple[int, float]:
    """Tokens that came after their sequence's first step, and the time they took."""
    rows = [sequence.token_times_s or [0.0] for sequence in call.sequences]
    tokens = sum(time > times[0] for times in rows for time in times)
    return tokens, max(times[-1] for times in rows) - min(times[0] for times in rows)


def compute_decode_rate(calls: list[Call]) -> float | None:
    """The rate after the first token."""
    if not all(sequence.token_times_s for call in calls for sequence in call.sequences):
        return None
    tokens = sum_per_pass(calls, lambda call: _measure_decode_phase(call)[0])
    return (
        tokens / sum_per_pass(calls, lambda call: _measure_decode_phase(call)[1])
        if tokens
        else None
    )


def compute_energy_j_per_token(calls: list[Call]) -> float | None:
    """None without an energy counter, or if the calls are too short for its resolution."""
    if any(call.power_w is None for call in calls) or sum(c.seconds for c in calls) < MIN_ENERGY_S:
        return None
    joules = sum_per_pass(calls, lambda call: (call.power_w or 0) * call.seconds)
    return joules / sum_per_pass(calls, lambda call: call.tokens)


def fill_rates(row: Row, calls: list[Call], new_tokens: float, stopped_narrow: bool) -> None:
    """Fill in tokens/s with its interval, and the rates that follow from it."""
    rate = row.tokens_per_s = compute_tokens_per_s(calls)
    if (half_width := compute_log_half_width(calls, stopped_narrow)) is not None:
        factor = math.exp(min(half_width, 50))
        row.tokens_per_s_low, row.tokens_per_s_high = rate / factor, rate * factor
    row.seconds_per_token, row.requests_per_s = 1 / rate, rate / new_tokens


def fill_speed(row: Row, timing: Timing) -> None:
    """Fill in the rates and latencies of a cell without load."""
    calls = timing.timed
    sequences = sum_per_pass(calls, lambda call: len(call.sequences))
    row.samples, row.prompts = len(calls), len({s.prompt for c in calls for s in c.sequences})
    row.output_tokens = sum_per_pass(calls, lambda call: call.tokens)
    row.new_tokens = row.output_tokens / sequences
    row.prompt_tokens = (
        sum_per_pass(calls, lambda c: sum(s.prompt_tokens for s in c.sequences)) / sequences
    )

    fill_rates(row, calls, row.new_tokens, timing.stopped_narrow)
    row.decode_tokens_per_s = compute_decode_rate(calls)
    row.slowing = is_slowing(compute_pass_rates(calls))

    for name, values in {
        "ttft": _compute_prompt_medians(calls, get_ttft_s),
        "tpot": _compute_prompt_medians(calls, compute_tpot_s),
        "latency": _compute_medians_ms((call.batch, call.seconds) for call in calls),
    }.items():
        setattr(row, f"{name}_ms", median(values) if values else None)
        setattr(row, f"{name}_p95_ms", compute_p95(values))

    row.first_call_s = timing.calls[0].seconds


def compute_cost(price_per_hour: float, units_per_s: float, unit_count: float) -> float:
    """The price of `unit_count` tokens or requests."""
    return price_per_hour / 3600 / units_per_s * unit_count


def fill_resources(row: Row, timing: Timing, price_per_hour: float | None) -> None:
    """Fill in where the cell ran, and what it used."""
    row.measured_at, row.disturbed = timing.measured_at, timing.disturbed
    row.hardware, row.allocation = timing.machine.hardware, timing.allocation
    row.threads, row.load_s = timing.threads or None, timing.load_s
    row.versions = ", ".join(f"{name} {version}" for name, version in timing.versions.items())
    row.peak_rss_mb, row.peak_vram_mb = timing.peak_rss_mb, timing.peak_vram_mb
    row.energy_j_per_token, row.gpu = compute_energy_j_per_token(timing.timed), timing.gpu
    row.price_per_hour = price_per_hour
    if price_per_hour and row.tokens_per_s and row.requests_per_s:
        tokens_per_s = amortize_rate(row, row.tokens_per_s)
        row.cost_per_million_tokens = compute_cost(price_per_hour, tokens_per_s, 1e6)
        row.cost_per_1k_requests = compute_cost(price_per_hour, get_request_rate(row), 1e3)


def fill_speculation(row: Row, timing: Timing) -> None:
    """Fill in how well the guesses did."""
    calls = timing.timed

    def sum_counts(count: str) -> float:
        return sum_per_pass(calls, lambda call: (call.speculation or {}).get(count, 0))

    def count_marked_steps(call: Call) -> int:
        return len(set(call.sequences[0].token_times_s or ()))

    # transformers' assisted generation counts nothing, but the tokens of a step share a time.
    steps = sum_counts("steps") or sum_per_pass(calls, count_marked_steps)
    row.tokens_per_step = sum_per_pass(calls, lambda call: call.tokens) / steps if steps else None
    row.acceptance_rate = (
        sum_counts("accepted") / sum_counts("proposed") if sum_counts("proposed") else None
    )
