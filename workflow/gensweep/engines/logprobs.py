"""`Decoding.logprobs` for engines that expose each step's logits."""

import numpy as np

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding


def compute_logprobs(
    logits: np.ndarray, tokens: Tokens, decoding: Decoding, eos_ids: tuple[int, ...]
) -> list[float]:
    """The log-probability of each row's token under its row of [rows, vocabulary] `logits`."""
    with np.errstate(over="ignore"):  # an engine may mask a token with the lowest float
        scores = np.divide(logits, decoding.temperature or 1, dtype=np.float32)
    if decoding.force_length:
        scores[:, list(eos_ids)] = -np.inf
    scores -= scores.max(1, keepdims=True)
    chosen = scores[np.arange(len(tokens)), tokens]
    logprobs: list[float] = (chosen - np.log(np.exp(scores, out=scores).sum(1))).tolist()
    return logprobs
