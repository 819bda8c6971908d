"""Choosing a token from logits, the same way for the target and for its draft.

Sampling adds Gumbel noise that depends only on the seed and the position, and takes the maximum.
That is an exact draw from the target's distribution whatever was drafted, and a draft that shares
the noise tends to make the same draw.
"""

import numpy as np

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, ModelInfo


class TokenSelector:
    """One call's decoding rules, in transformers' order."""

    def __init__(self, model: ModelInfo, decoding: Decoding) -> None:
        self.decoding = decoding
        self.masked_ids = list(model.eos_ids) if decoding.force_length else []
        self.start = [] if model.decoder_start_id is None else [model.decoder_start_id]

    def compute_scores(self, logits: np.ndarray, context: Tokens) -> np.ndarray:
        """Logits after the penalty and the end-of-sequence mask."""
        penalty = self.decoding.repetition_penalty
        if penalty == 1 and not self.masked_ids:
            return logits
        scores = logits.copy()
        if penalty != 1:
            seen = [token for token in self.start + context if token < len(scores)]
            scores[seen] = np.where(
                logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty
            )
        scores[self.masked_ids] = -np.inf
        return scores

    def compute_ranking(self, logits: np.ndarray, context: Tokens) -> np.ndarray:
        """Scores whose maximum is the token to follow `context`."""
        scores = self.compute_scores(logits, context)
        if not self.decoding.temperature:
            return scores
        scores = self._truncate_scores(scores / self.decoding.temperature)
        rng = np.random.default_rng([self.decoding.seed, len(context)])
        exponential = rng.standard_exponential(len(scores), np.float32)
        return scores - np.log(np.maximum(exponential, 1e-30))  # type: ignore[no-any-return]

    def _truncate_scores(self, scores: np.ndarray) -> np.ndarray:
        top_k, top_p = self.decoding.top_k, self.decoding.top_p
        if 0 < top_k < len(scores):
            scores[scores < np.partition(scores, -top_k)[-top_k]] = -np.inf
        if top_p < 1:
            ordered = np.sort(scores[np.isfinite(scores)])[::-1]
            mass = np.cumsum(np.exp(ordered - ordered[0]), dtype=np.float64)
            scores[scores < ordered[np.searchsorted(mass, top_p * mass[-1])]] = -np.inf
        return scores
