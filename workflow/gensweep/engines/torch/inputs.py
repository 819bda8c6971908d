"""Building the arguments of a transformers model."""

import inspect
from typing import Any

from gensweep.core.tokens import Tokens


def pad_prompts(
    prompts: list[Tokens], left: bool, width: int = 0
) -> tuple[list[Tokens], list[Tokens]]:
    """Ids and attention mask, at least `width` wide. Each row is padded with its own first token,
    because the repetition penalty ignores the mask and would penalize a pad id that is also
    end-of-sequence."""
    width = max(width, *map(len, prompts))
    ids, mask = [], []
    for prompt in prompts:
        padding = prompt[:1] * (width - len(prompt))
        masked, attended = [0] * len(padding), [1] * len(prompt)
        ids.append(padding + prompt if left else prompt + padding)
        mask.append(masked + attended if left else attended + masked)
    return ids, mask


def get_cache_keyword(model: Any) -> str:
    """The name of the model's KV cache argument, which depends on the transformers release."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
