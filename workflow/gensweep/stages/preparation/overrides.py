"""Applying a model's `overrides` to its transformers config."""

from itertools import cycle, islice
from typing import Any

from gensweep.core.errors import UserError, suggest_choice


def apply_overrides(original: Any, overrides: dict[str, Any]) -> Any:
    """The config with these changes. Sizes that followed from the changed ones follow them."""
    saved = original.to_diff_dict()
    for key in overrides:
        if not hasattr(original, key):
            raise UserError(
                f"overrides.{key}: a {original.model_type} config has no such key. "
                + suggest_choice(key, sorted(saved))
            )
    names = original.attribute_map
    changes = {names.get(key, key): value for key, value in overrides.items()}
    width, heads, layers = (
        changes.get(names.get(key, key), getattr(original, key, 1))
        for key in ("hidden_size", "num_attention_heads", "num_hidden_layers")
    )
    if "head_dim" in saved and saved["head_dim"] == _get_head_dim(original):
        saved["head_dim"] = width // heads
    if saved.get("num_key_value_heads", 0) == getattr(original, "num_attention_heads", None):
        saved["num_key_value_heads"] = heads
    if saved.get("layer_types"):
        saved["layer_types"] = list(islice(cycle(saved["layer_types"]), layers))
    return type(original).from_dict(saved | changes)


def _get_head_dim(config: Any) -> int:
    return int(config.hidden_size // config.num_attention_heads)
