"""A repair to transformers' assisted generation."""

from functools import cache
from typing import Any

import transformers
from transformers import DynamicCache
from transformers.generation.candidate_generator import AssistedCandidateGenerator


@cache
def patch_assistant_rewind() -> None:
    """Before 5.17, transformers drops one token from the assistant's cache, however many were
    rejected, and then crashes on an empty input."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17):
        return
    original = AssistedCandidateGenerator._update_past_and_masks

    def update(self: Any, input_ids: Any) -> bool:
        past = self.assistant_kwargs.get("past_key_values")
        if past is None:
            if not self.assistant_model.config.is_encoder_decoder:
                # Without a config it keeps every position, so a sliding window can rewind.
                self.assistant_kwargs["past_key_values"] = DynamicCache()
            return False
        surplus = past.get_seq_length() - (input_ids.shape[-1] - 1)
        return bool(original(self, input_ids, num_added_tokens=max(surplus, 0)))

    AssistedCandidateGenerator._update_past_and_masks = update
