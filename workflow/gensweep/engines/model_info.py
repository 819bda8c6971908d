"""What a model's config files say, read without importing transformers."""

from collections.abc import Mapping
from typing import Any

from gensweep.core.errors import UserError
from gensweep.core.model_files import CONTEXT_KEYS, get_text_config
from gensweep.engines.base import ModelInfo

RELATIVE_POSITIONS = {"t5", "mt5", "umt5"}  # these list n_positions, but have no such limit


def parse_model_info(config: Mapping[str, Any], generation: Mapping[str, Any]) -> ModelInfo:
    """The facts that planning and the engines need."""
    text = get_text_config(config)
    if "vocab_size" not in text or "model_type" not in config:
        raise UserError("its config.json has no model_type or vocab_size. Name a language model.")

    def get_token_id(name: str) -> Any:
        values = generation.get(name), config.get(name), text.get(name)
        return next((value for value in values if value is not None), None)

    eos_ids = convert_to_ids(get_token_id("eos_token_id"))
    pad = get_token_id("pad_token_id")
    return ModelInfo(
        model_type=config["model_type"],
        architecture=(config.get("architectures") or [""])[0],
        encoder_decoder=bool(config.get("is_encoder_decoder")),
        vocab_size=text["vocab_size"],
        context=None if config["model_type"] in RELATIVE_POSITIONS else _get_context(text),
        eos_ids=eos_ids,
        pad_id=pad if pad is not None and pad >= 0 else (*eos_ids, 0)[0],
        decoder_start_id=get_token_id("decoder_start_token_id"),
        forced_bos_id=get_token_id("forced_bos_token_id"),
    )


def convert_to_ids(value: int | list[int] | None) -> tuple[int, ...]:
    """A config's `eos_token_id`, which may be one id or a list."""
    return tuple(value) if isinstance(value, list) else () if value is None else (value,)


def _get_context(text: Mapping[str, Any]) -> int | None:
    context = next((text[key] for key in CONTEXT_KEYS if text.get(key)), None)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    if context and rope.get("rope_type", rope.get("type")) == "yarn":
        # Users enable YaRN by adding rope_scaling alone, leaving max_position_embeddings as it was.
        original = rope.get("original_max_position_embeddings") or context
        return max(int(context), int(original * (rope.get("factor") or 1)))
    return context
