"""Attaching and merging a peft adapter, for a sweep's preparation and for a refresh."""

import json
import shutil
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from peft import (
    LoraConfig,
    PeftConfig,
    get_peft_model,
    load_peft_weights,
    set_peft_model_state_dict,
)
from safetensors import SafetensorError
from transformers import GenerationConfig

from gensweep.core.errors import UserError
from gensweep.core.model_files import (
    ADAPTER_WEIGHTS,
    build_generation_config,
    count_embedding_rows,
    is_value_head,
    read_configs,
)
from gensweep.engines.base import ModelInfo
from gensweep.engines.library_errors import shorten_message
from gensweep.engines.pretrained import get_auto_class

PLACEHOLDER_RANK = 16


def load_float_model(directory: Path, info: ModelInfo) -> Any:
    """The model at fp32, on the CPU."""
    model, report = get_auto_class(info).from_pretrained(
        directory,
        dtype=torch.float32,
        use_safetensors=None if info.allow_pickle else True,
        trust_remote_code=info.trust_remote_code,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # transformers has filled them at random
        raise UserError(
            f"{directory} does not fit its config.json: {len(missing)} missing weights, such as "
            f"{missing[0]}. Save the whole model again with save_pretrained."
        )
    return model


def save_model(
    model: Any, info: ModelInfo, source: Path, files: Mapping[str, Path], directory: Path
) -> None:
    """Write `model`, the generation config of `source` and copies of `files` to `directory`."""
    model.generation_config = GenerationConfig()  # saving rejects many that loading accepts
    model.save_pretrained(directory)
    generation = build_generation_config(*read_configs(source), info.eos_ids)
    (directory / "generation_config.json").write_text(json.dumps(generation, indent=2))
    for name, file in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, directory / name)


def read_adapter(adapter: Path) -> tuple[Any, dict[str, Any]]:
    """The adapter's config and weights."""
    try:
        config = PeftConfig.from_pretrained(str(adapter))
        weights = load_peft_weights(str(adapter), device="cpu")
    except (ValueError, TypeError, KeyError, SafetensorError) as error:
        raise UserError(f"{adapter} is no readable adapter: {shorten_message(error)}") from None
    if config.is_prompt_learning:
        raise UserError(f"{adapter} adds virtual tokens. Name an adapter such as LoRA.")
    return config, weights


def attach_adapter(base: Any, adapter: Path) -> Any:
    """The peft model around `base`, whose layers it replaces in place."""
    config, weights = read_adapter(adapter)
    vocab_size = base.config.get_text_config().vocab_size
    if (row_count := count_embedding_rows(weights)) not in (None, vocab_size):
        fix = "adapter_model.safetensors. Load it with peft, and save it again"
        if (adapter / ADAPTER_WEIGHTS[0]).exists():  # from which planning resizes the base model
            fix = "a sweep of its own"
        raise UserError(
            f"{adapter} resizes the embeddings from {vocab_size} to {row_count} rows, which needs "
            f"{fix}."
        )
    try:
        model = get_peft_model(base, config).eval()
        loaded = set_peft_model_state_dict(model, weights)
    except (ValueError, RuntimeError, KeyError) as error:
        raise UserError(
            f"{adapter} was not trained on this model: {shorten_message(error)}"
        ) from None
    # After a resize, peft saves each embedding of modules_to_save a second time, under that name.
    unexpected = [
        key
        for key in loaded.unexpected_keys
        if not is_value_head(key) and ".modules_to_save." not in key
    ]
    if stray := [*unexpected, *(key for key in loaded.missing_keys if "lora_" in key)]:
        raise UserError(f"{adapter} was not trained on this model: {stray[0]} has no match.")
    return model


def merge_adapter(model: Any, adapter: Path) -> Any:
    """Tied weights are separated first, so that a head's update leaves the embedding as it is."""
    was_tied = getattr(model.config, "tie_word_embeddings", False)
    users: dict[int, list[Any]] = defaultdict(list)
    for module in model.modules():
        if (weight := dict(module.named_parameters(recurse=False)).get("weight")) is not None:
            users[id(weight)].append(module)
    tied_groups = [modules for modules in users.values() if len(modules) > 1]
    for first, *others in tied_groups:
        for module in others:
            module.weight = torch.nn.Parameter(first.weight.detach().clone())
    try:
        merged = model.merge_and_unload(safe_merge=True)
    except (NotImplementedError, ValueError) as error:
        raise UserError(
            f"{adapter} cannot be merged into the weights: {shorten_message(error)}"
        ) from None
    for first, *others in tied_groups:
        for module in others:
            if torch.equal(module.weight, first.weight):
                module.weight = first.weight
    is_tied = merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    # In an encoder-decoder model the flag also ties the encoder, and T5's sets a scale.
    # transformers leaves such a head untied when the saved tensors differ.
    for config in (merged.config, merged.config.get_text_config()):
        config.tie_word_embeddings = was_tied if merged.config.is_encoder_decoder else is_tied
    return merged


def load_merged_model(base: Path, adapter: Path, info: ModelInfo) -> Any:
    """`base` is read anew, so that no earlier adapter remains in the result."""
    return merge_adapter(attach_adapter(load_float_model(base, info), adapter), adapter)


def write_placeholder_adapter(base: Path, info: ModelInfo, directory: Path) -> None:
    """An untrained LoRA on every linear layer, to time the refresh of a model that has none."""
    config = LoraConfig(r=PLACEHOLDER_RANK, target_modules="all-linear")
    model = get_peft_model(load_float_model(base, info), config)
    model.save_pretrained(str(directory), save_embedding_layers=False)
