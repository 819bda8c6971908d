"""A small random-weight model with a source model's architecture and settings.

It converts in a fraction of the source's time, and at fp32, so it shows a setting that an exporter
drops even where quantization error would hide that in the real artifact.
"""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from gensweep.engines.base import ModelInfo
from gensweep.engines.pretrained import create_id_tokenizer, get_auto_class

VOCABULARY = 520  # no other layer's width: GenAI's builder finds the output layer by it
FIRST_ORDINARY_ID = 3
HEADS = 4
FEED_FORWARD_WIDTH = 64
CONTEXT = 1024
WEIGHT_GAIN = 1.5  # makes attention selective enough that a wrong position changes the logits
MAX_PARAMETERS = 400_000_000

ORIGINAL_CONTEXT = "original_max_position_embeddings"
MAX_THRESHOLDS = {
    **dict.fromkeys(["sliding_window", "window_size", "attention_chunk_size"], 32),
    ORIGINAL_CONTEXT: 256,  # llama.cpp compares it with a context that is a multiple of 256
}
WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim")
HEAD_KEY = re.compile(r"(num|n|(num|encoder|decoder)_attention)_heads?")
KV_HEAD_KEY = re.compile(r"num_(key_value|kv)_heads")
FEED_FORWARD_KEY = re.compile(r".*(intermediate_size|ffn_dim|ffn_hidden_size)|d_ff|n_inner")
DEPTH_KEY = re.compile(r"n_layer|num_(hidden_|decoder_)?layers|(encoder|decoder)_layers")


def find_thresholds(config: Any, context: int | None) -> dict[str, int]:
    """The sequence lengths past which the model computes differently, by their config keys."""
    text = config.get_text_config(decoder=True).to_dict()
    settings = text | (text.get("rope_parameters") or {})
    values = {key: settings.get(key) for key in MAX_THRESHOLDS}
    return {
        key: value
        for key, value in values.items()
        if isinstance(value, int) and 0 < value < (context or CONTEXT)
    }


def write_probe_model(
    source: Path, info: ModelInfo, directory: Path, full_depth: bool
) -> tuple[Any, ModelInfo]:
    """Save the probe model of the model in `source`, and return it with its description."""
    config = transformers.AutoConfig.from_pretrained(
        source, trust_remote_code=info.trust_remote_code
    )
    context = _shrink_lengths(config, info.context)
    _shrink_sizes(config, full_depth)
    pad_id = info.pad_id if info.pad_id < FIRST_ORDINARY_ID else 0  # M2M100's offsets positions
    start_id = 2 if info.encoder_decoder else None
    ids = {"pad_token_id": pad_id, "bos_token_id": 1, "eos_token_id": 2}
    for part in (config, config.get_text_config(decoder=True)):
        part.update(ids | {"decoder_start_token_id": start_id})
    info = replace(info, vocab_size=VOCABULARY, context=context, eos_ids=(2,), pad_id=pad_id)
    info = replace(info, decoder_start_id=start_id, forced_bos_id=None)

    def build_model() -> Any:
        arguments = {"dtype": torch.float32, "attn_implementation": "eager"}
        return get_auto_class(info).from_config(
            config, trust_remote_code=info.trust_remote_code, **arguments
        )

    with torch.device("meta"):
        if (count := build_model().num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"the probe model would have {count:,} parameters")
    torch.manual_seed(0)
    model = build_model().eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, WEIGHT_GAIN * weight.shape[-1] ** -0.5)
        else:
            weight += 0.1 * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(directory)
    create_id_tokenizer(info).save_pretrained(directory)
    return model, info


def _shrink_lengths(config: Any, context: int | None) -> int | None:
    """Lower each threshold so that a short prompt passes it. Returns the new context."""
    text, thresholds = config.get_text_config(decoder=True), find_thresholds(config, context)
    rope = getattr(text, "rope_parameters", None) or {}
    for key, value in thresholds.items():
        if hasattr(text, key):
            setattr(text, key, min(value, MAX_THRESHOLDS[key]))
        if key in rope:
            rope[key] = min(value, MAX_THRESHOLDS[key])
    original, lowered = thresholds.get(ORIGINAL_CONTEXT, 0), MAX_THRESHOLDS[ORIGINAL_CONTEXT]
    if original > lowered and context:
        # RoPE scaling depends on the ratio of the two contexts.
        text.max_position_embeddings = text.max_position_embeddings * lowered // original
        return context * lowered // original
    return context


def _shrink_sizes(config: Any, full_depth: bool) -> None:
    """Keep the size of a head, and the kind of attention: multi-head, grouped or multi-query."""
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            _shrink_sizes(part, full_depth)
    settings = config.to_dict()
    heads = max(getattr(config, "num_attention_heads", HEADS), HEADS)
    layers = getattr(config, "num_hidden_layers", 0)
    per_layer = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == layers}
    per_layer = {k: v for k, v in per_layer.items() if "layer" in k}
    kinds = [repr(kind) for kind in zip(*per_layer.values(), strict=True)]
    depth = layers if full_depth else max([2, *(kinds.index(kind) + 1 for kind in kinds)])
    for key, value in settings.items():
        if key in per_layer:
            setattr(config, key, value[:depth])
        elif type(value) is not int:
            continue
        elif key == "vocab_size":
            setattr(config, key, VOCABULARY)
        elif key in WIDTH_KEYS:
            setattr(config, key, value * HEADS // heads)
        elif KV_HEAD_KEY.fullmatch(key):
            setattr(config, key, min(value, HEADS if value == heads else HEADS // 2))
        elif HEAD_KEY.fullmatch(key):
            setattr(config, key, min(value, HEADS))
        elif FEED_FORWARD_KEY.fullmatch(key):
            setattr(config, key, min(value, FEED_FORWARD_WIDTH))
        elif DEPTH_KEY.fullmatch(key):
            setattr(config, key, min(value, depth))
