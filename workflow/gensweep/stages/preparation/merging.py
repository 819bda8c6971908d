"""Merging a peft adapter, and checking the saved result against the unmerged model."""

from pathlib import Path
from typing import Any

import torch

from gensweep.core.errors import UserError
from gensweep.engines.adapters import attach_adapter, load_float_model, merge_adapter, save_model
from gensweep.specs.inputs import MergeSpec
from gensweep.specs.job import Job

PROBE_TOKEN_COUNT = 16
MAX_LOGIT_ERROR = 2e-3  # relative to the largest logit; fp32 rounding stays far below it


def save_merged_model(spec: MergeSpec, job: Job, directory: Path) -> None:
    """Write model/ and, if the adapter resized the embeddings, the resized base model in base/."""
    job.print_status(f"Merging the adapter {spec.adapter}")
    base = load_float_model(spec.source, spec.info)
    if base.config.get_text_config().vocab_size != spec.info.vocab_size:
        _resize_embeddings(base, spec.info.vocab_size)
        save_model(base, spec.info, spec.source, spec.tokenizer_files, directory / "base")
    base_checksums = _compute_checksums(base)
    model = attach_adapter(base, spec.adapter)
    expected = _compute_probe_logits(base)  # peft has changed it in place
    merged = merge_adapter(model, spec.adapter)
    if _compute_checksums(merged) == base_checksums:
        raise UserError(
            f"{spec.adapter} changes no weight when merged. Was it saved before training?"
        )
    save_model(merged, spec.info, spec.source, spec.tokenizer_files, directory / "model")
    del base, model, merged
    actual = _compute_probe_logits(load_float_model(directory / "model", spec.info))
    error = ((actual - expected).abs().max() / expected.abs().max()).item()
    if not error <= MAX_LOGIT_ERROR:
        raise UserError(
            f"{spec.adapter} cannot be merged into {spec.info.model_type} weights: the saved "
            f"model's logits differ from the unmerged model's by {error:.1%}. "
            "Merge it in your training code, and name the result as `source`."
        )


def _resize_embeddings(model: Any, row_count: int) -> None:
    """New rows are the mean of the others, until the adapter's saved embeddings replace them."""
    old_count = model.config.get_text_config().vocab_size
    model.resize_token_embeddings(row_count, mean_resizing=False)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[old_count:] = layer.weight.data[:old_count].mean(0)


def _compute_checksums(model: Any) -> dict[str, float]:
    return {
        name: torch.linalg.vector_norm(weight, 1, dtype=torch.float64).item()
        for name, weight in model.named_parameters(remove_duplicate=False)
    }


@torch.no_grad()
def _compute_probe_logits(model: Any) -> torch.Tensor:
    last_id = model.config.get_text_config().vocab_size - 1
    ids = torch.linspace(0, last_id, PROBE_TOKEN_COUNT).long()[None]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **decoder, use_cache=False).logits
