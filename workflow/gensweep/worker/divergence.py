"""An engine's KL divergence from the source model. This runs in the engine's process."""

import numpy as np

from gensweep.core.errors import EngineFailure
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Engine


def _append_rest(top: np.ndarray) -> np.ndarray:
    return np.maximum(np.append(top, 1 - top.sum()), 1e-12)


def compute_kl_sum(
    engine: Engine,
    prompt: Tokens,
    output: Tokens,
    ids: list[Tokens],
    probabilities: list[list[float]],
) -> float:
    """KL summed over the positions of `output`, which is forced one step at a time.

    `ids` and `probabilities` are the source's likeliest tokens. The others form one bucket.
    """
    total = 0.0
    steps = engine.forced_logits(prompt, output)
    for logits, top_ids, top in zip(steps, ids, probabilities, strict=True):
        if not np.isfinite(logits.max()):
            raise EngineFailure("the model gave NaN or infinite logits at this precision")
        weights = np.exp(logits - logits.max(), dtype=np.float64)
        p, q = _append_rest(np.array(top)), _append_rest(weights[top_ids] / weights.sum())
        total += max(0.0, float(p @ np.log(p / q)))
    return total
