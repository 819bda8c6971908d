"""What "better" means among the cells of one workload point."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from gensweep.analysis.rollouts import amortize_rate, get_request_rate
from gensweep.core.columns import Row
from gensweep.core.records import Call
from gensweep.measure.rate import compute_tokens_per_s


@dataclass(frozen=True)
class Objective:
    """Cells are ranked by `get_tier`, and within a tier by a noisy rate. More is better."""

    get_rate: Callable[[Row], float]
    compute_rate: Callable[[list[Call]], float]  # from calls, so without refreshes
    get_interval: Callable[[Row], tuple[float | None, float | None]]
    get_tier: Callable[[Row], float] = lambda _: 0
    get_scale: Callable[[Row], float] = lambda _: 1  # turns those two into `get_rate`'s unit

    def get_rank_key(self, row: Row) -> tuple[float, float]:
        """Sorts the best row last."""
        return self.get_tier(row), self.get_rate(row)


def _invert_ms(milliseconds: float | None) -> float:
    return 1000 / milliseconds if milliseconds else 0


def _compute_inverse_latency(calls: list[Call]) -> float:
    requests = (one for call in calls for one in call.sequences if not one.error)
    return 1 / median([one.seconds or 0 for one in requests] or [float("inf")])


def _get_requests_per_price(row: Row) -> float:
    """Without a price, a request costs its share of the machine's time."""
    return get_request_rate(row) / (row.price_per_hour or 1)


def _get_token_rate(row: Row) -> float:
    return amortize_rate(row, row.tokens_per_s or 0)


def _get_token_interval(row: Row) -> tuple[float | None, float | None]:
    if row.refresh_every:
        return row.amortized_tokens_per_s_low, row.amortized_tokens_per_s_high
    return row.tokens_per_s_low, row.tokens_per_s_high


_TOKEN_RATE = _get_token_rate, compute_tokens_per_s, _get_token_interval
_LATENCY = (
    lambda row: _invert_ms(row.latency_ms),
    _compute_inverse_latency,
    lambda row: (_invert_ms(row.latency_ms_high), _invert_ms(row.latency_ms_low)),
)
OBJECTIVES = {
    "tokens_per_s": Objective(*_TOKEN_RATE),
    "amortized_tokens_per_s": Objective(*_TOKEN_RATE),
    # At a fixed request rate, every server that keeps up writes as many tokens a second.
    "latency_ms": Objective(*_LATENCY),
    "cost_per_1k_requests": Objective(
        _get_requests_per_price,
        *_TOKEN_RATE[1:],
        get_scale=lambda row: _get_requests_per_price(row) / (_get_token_rate(row) or 1),
    ),
    "concurrency": Objective(*_TOKEN_RATE, get_tier=lambda row: row.concurrency or 0),
    "request_rate": Objective(*_LATENCY, get_tier=lambda row: row.request_rate or 0),
}
