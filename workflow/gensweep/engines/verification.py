"""Exporting a model, and comparing the export's logits with those of transformers.

Two comparisons are made. A probe model, converted at fp32, must match closely: that tests the
architecture and its settings. The artifact itself must match as far as its precision allows: that
tests the weights.
"""

import gc
import logging
import random
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.core.tokens import Tokens
from gensweep.engines import probe_model
from gensweep.engines.base import Engine, Exported, ModelInfo, Setup
from gensweep.engines.converted import ConvertedEngine, LengthLimit
from gensweep.engines.pretrained import load_pretrained

STEPS = 8  # the positions that are compared, at the end of each sequence
PROBE_TOKENS = 64  # for a model with no threshold
# Correct probes measure up to 5e-5, from llama.cpp's GELU table. A lost window measures over 0.2.
MAX_PROBE_DISTANCE = 2e-4
MAX_FP32_DISTANCE = 1e-3
MAX_QUANTIZED_DISTANCE = 0.6  # int4 measures about 0.06 on SmolLM2-135M and distilgpt2

logger = logging.getLogger(__name__)


class Match(Enum):
    """At which sequence lengths the probe model's export gives the probe model's logits."""

    ALWAYS = auto()
    WITHIN_THRESHOLDS = auto()
    NEVER = auto()
    UNKNOWN = auto()  # it could not be built, converted or run


def export_and_compare(
    engine: type[ConvertedEngine], source: Path, target: Path, setup: Setup
) -> Exported:
    """`engine.convert`, which raises `Unsupported` if the result is not the source's model."""
    info, is_fp32 = setup.model, setup.precision == "fp32"
    # Only eager attention has all of a model's settings, such as Gemma 2's soft cap.
    model = load_pretrained(source, info, "float32" if is_fp32 else "auto", "eager")
    bos_id = getattr(model.config.get_text_config(decoder=True), "bos_token_id", None)
    tokens = _draw_tokens(info, 3 * STEPS)
    if not info.encoder_decoder and isinstance(bos_id, int) and 0 <= bos_id < info.vocab_size:
        tokens[0] = bos_id  # Gemma is unstable without it
    expected = _compute_source_logits(model, tokens, 2 * STEPS, info)
    thresholds = probe_model.find_thresholds(model.config, info.context)
    del model
    gc.collect()

    match = _compare_probe_model(engine, source, setup)
    if match is Match.NEVER:
        raise Unsupported(
            f"{engine.title} does not carry over every setting of this {info.model_type} model: "
            "at fp32, a small model with its config.json gives other logits than in transformers"
        )
    exported = _convert(engine, source, target, setup, match)
    gc.collect()
    distance = _measure_distance(_load(engine, target, setup), tokens, 2 * STEPS, expected)
    if distance > (MAX_FP32_DISTANCE if is_fp32 else MAX_QUANTIZED_DISTANCE):
        raise Unsupported(
            f"{engine.title}'s {setup.precision} export gives other logits than transformers: "
            f"their distance is {distance:.2g}, where 0 is equal and 1 is unrelated"
        )
    if match is Match.WITHIN_THRESHOLDS:
        setting = min(thresholds, key=thresholds.__getitem__)
        LengthLimit(thresholds[setting], setting).write(target)
    return exported


def _convert(
    engine: type[ConvertedEngine], source: Path, target: Path, setup: Setup, match: Match
) -> Exported:
    """An exporter's own exception goes to the log, and the caller gets a sentence."""
    try:
        return engine.convert(source, target, setup)
    except (Unsupported, UserError, MemoryError, OSError):
        raise
    except Exception as error:
        logger.exception("The exporter failed.")
        message = f"{engine.title} cannot convert this {setup.model.model_type} model"
        if isinstance(error, NotImplementedError):
            raise Unsupported(f"{message}: {error}") from error
        if match is Match.UNKNOWN:  # the probe model failed too
            raise Unsupported(
                f"{message} with the settings in its config.json; the export's log has the details"
            ) from error
        raise EngineFailure(
            f"{message} to {setup.precision}, though it converts the architecture to fp32: {error}"
        ) from error


def _compare_probe_model(engine: type[ConvertedEngine], source: Path, setup: Setup) -> Match:
    # An exporter may build another graph for fp32 on a GPU than for the precision in question.
    device = setup.device if setup.precision == "fp32" else "cpu"
    try:
        for full_depth in (False, True):  # llama.cpp infers some settings from the layer count
            with TemporaryDirectory() as directory, TemporaryDirectory() as target:
                model, info = probe_model.write_probe_model(
                    source, setup.model, Path(directory), full_depth
                )
                probe_setup = Setup(info, "fp32", setup.threads, device)
                engine.convert(Path(directory), Path(target), probe_setup)
                match = _compare_lengths(_load(engine, Path(target), probe_setup), model, info)
            if match is not Match.NEVER:
                break
    except Exception:
        logger.exception("The probe model failed, so only the artifact is compared.")
        return Match.NEVER if full_depth else Match.UNKNOWN
    return match


def _compare_lengths(engine: Engine, model: Any, info: ModelInfo) -> Match:
    context = info.context or probe_model.CONTEXT

    def is_equal(length: int, steps: int = STEPS) -> bool:
        tokens = _draw_tokens(info, min(length, context))
        steps = min(steps, len(tokens) - 1)
        expected = _compute_source_logits(model, tokens, steps, info)[1 - STEPS :]
        return _measure_distance(engine, tokens, steps, expected) <= MAX_PROBE_DISTANCE

    thresholds = set(probe_model.find_thresholds(model.config, info.context).values())
    if not is_equal(min(thresholds, default=PROBE_TOKENS)):
        return Match.NEVER
    if thresholds and not (
        is_equal(3 * max(thresholds) // 2 + STEPS)
        and all(is_equal(threshold + STEPS, 2 * STEPS) for threshold in thresholds)  # decode across
        and is_equal(min(thresholds))  # again, since a long sequence may leave state behind
    ):
        return Match.WITHIN_THRESHOLDS
    return Match.ALWAYS


def _load(engine: type[Engine], path: Path, setup: Setup) -> Engine:
    loaded = engine()
    loaded.load(path, replace(setup, role="draft"))  # which needs no library beyond the exporter's
    return loaded


def _draw_tokens(info: ModelInfo, count: int) -> Tokens:
    """Low ids are a vocabulary's frequent tokens."""
    ids = range(probe_model.FIRST_ORDINARY_ID, min(info.vocab_size, 4096))
    return random.Random(count).choices(ids, k=count)


@torch.no_grad()
def _compute_source_logits(model: Any, tokens: Tokens, steps: int, info: ModelInfo) -> Any:
    """[steps - 1, vocabulary]: the logits before each of the last `steps` tokens but the first,
    which a model may force."""
    inputs = {"input_ids": tokens[:-1]}
    if info.encoder_decoder:
        start = [info.decoder_start_id or 0]
        inputs = {"input_ids": tokens[:-steps], "decoder_input_ids": start + tokens[-steps:-1]}
    output = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()}, use_cache=False)
    return output.logits[0, 1 - steps :].float().numpy()


def _measure_distance(engine: Engine, tokens: Tokens, steps: int, expected: Any) -> float:
    """|a − b|² ÷ (|a|² + |b|²) over centred logits: 0 if they are equal, 1 if unrelated."""
    rows = [row.copy() for row in engine.forced_logits(tokens[:-steps], tokens[-steps:])]
    actual = np.array(rows[-len(expected) :], np.float64)
    if not np.isfinite(actual).all():
        return float("inf")
    a, b = (logits - logits.mean(1, keepdims=True) for logits in (actual, expected))
    return float(np.square(a - b).sum() / (np.square(a).sum() + np.square(b).sum()))
