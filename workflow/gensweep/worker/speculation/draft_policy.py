"""What steps cost on this machine, and from that, how many proposals to make."""

import time
from dataclasses import dataclass

import numpy as np

from gensweep.engines.base import Engine

CONTEXT = 32
REPEATS = 3
MIN_STEPS = 12  # the first few after loading are slow


def measure_step_seconds(engine: Engine, max_tokens: int) -> list[float]:
    """The best time of a step of 1, 2, ... `max_tokens` tokens that returns all their logits."""
    session = engine.session(list(range(8, 8 + CONTEXT)), max_tokens + 1)
    best = [float("inf")] * max_tokens
    for _ in range(max(REPEATS, MIN_STEPS // max_tokens)):
        for count in range(1, max_tokens + 1):
            start = time.perf_counter()
            session.append(list(range(8, 8 + count)))
            session.logits(count)
            best[count - 1] = min(best[count - 1], time.perf_counter() - start)
            session.rewind(count)
    return best


@dataclass(frozen=True)
class StepCosts:
    """Step times, measured once at load on fixed tokens, so they know nothing of any prompt."""

    verify_s: list[float]  # the target's step with 0, 1, ... proposals to check
    draft_s: float

    def should_draft_more(
        self,
        draft_count: int,
        prefix_probability: float,
        probability: float,
        draft_s: float,
        token_s: float,
    ) -> bool:
        """Whether more proposals should save more time than they cost.

        The first `draft_count` are all accepted with `prefix_probability`. Each further one takes
        `draft_s` and is accepted with `probability`. A token gained is worth `token_s`.
        """
        gain_s = 0.0
        for count in range(draft_count + 1, len(self.verify_s)):
            prefix_probability *= probability
            gain_s += prefix_probability * token_s - draft_s
            if gain_s > self.verify_s[count] - self.verify_s[draft_count]:
                return True
        return False

    def count_tokens_to_verify(self, probabilities: list[float], token_s: float) -> int:
        """How many of the proposals so far the target should check."""
        gains_s = np.cumsum([0, *np.cumprod(probabilities)]) * token_s
        return int(np.argmax(gains_s - self.verify_s[: len(gains_s)]))
