"""transformers' logits processors for a call's decoding rules, in its order."""

from typing import Any

import torch
from transformers import generation

from gensweep.engines.base import Decoding


def create_penalties(decoding: Decoding) -> list[Any]:
    """What applies to greedy and sampled decoding alike."""
    penalty = float(decoding.repetition_penalty)
    return [generation.RepetitionPenaltyLogitsProcessor(penalty)] if penalty != 1 else []


def create_warpers(decoding: Decoding) -> list[Any]:
    """What shapes the distribution that is sampled."""
    if not decoding.temperature:
        return []
    warpers = [generation.TemperatureLogitsWarper(float(decoding.temperature))]
    if decoding.top_k:
        warpers.append(generation.TopKLogitsWarper(decoding.top_k))
    if decoding.top_p < 1:
        warpers.append(generation.TopPLogitsWarper(decoding.top_p))
    return warpers


class LogprobRecorder:
    """A logits processor that changes nothing. `generate` calls it after its masks and before its
    warpers, and a step's token shows only in the next step's `input_ids`."""

    def __init__(self, decoding: Decoding) -> None:
        self.temperature = decoding.temperature or 1
        self.distribution: Any = None  # the latest step's [batch, vocabulary] log-probabilities
        self.steps: list[Any] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self.distribution is not None:
            self.steps.append(self.distribution.gather(1, input_ids[:, -1:]))
        self.distribution = (scores.float() / self.temperature).log_softmax(1)
        return scores

    def collect_logprobs(self, sequences: Any) -> list[list[float]]:
        """[batch, new tokens], given what `generate` returned."""
        last = self.distribution.gather(1, sequences[:, -1:])
        logprobs: list[list[float]] = torch.cat([*self.steps, last], 1).tolist()
        return logprobs
