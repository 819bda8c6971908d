"""`precision: tuned`: the most int4 matrices with which an int8 model still meets the gate.

Half of the calibration sequences decide how weights are rounded. The other half rank the matrices
and measure each candidate mix, so that neither figure benefits from that fit.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Calibration, Decoding, Engine, ModelInfo
from gensweep.engines.gptq import Int4Matrix, quantize_int4

NEW_TOKENS = 48
MIN_POSITIONS = 512  # outputs such as labels give too few to estimate an agreement
BATCH_SIZE = 8
TEMPERATURE = 0.3  # of `estimate_disagreement`
# On other prompts, SmolLM2-135M's mixes disagreed 1.15 to 1.45 times as often as estimated.
GENERALIZATION_FACTOR = 1.25
MAX_TRIALS = 3
AIM, TOLERANCE = 0.93, 0.85  # as shares of the error that `Calibration` allows

logger = logging.getLogger(__name__)

Layers = dict[str, list[Any]]  # by an engine's matrix, the linear layers that it concatenates


@dataclass(frozen=True)
class Completion:
    """A calibration prompt, and the greedy output for it."""

    prompt: Tokens
    output: Tokens


def generate_completions(
    engine: Engine, prompts: list[Tokens], model: ModelInfo, force_length: bool = False
) -> list[Completion]:
    """Outputs for `prompts`, sorted by length. Too few tokens are replaced by a forced length."""
    prompts = sorted(prompts, key=len)  # to save padding
    decoding = Decoding(min(NEW_TOKENS, (model.context or 2**31) - len(prompts[-1])), force_length)
    completions = []
    for start in range(0, len(prompts), BATCH_SIZE):
        batch = prompts[start : start + BATCH_SIZE]
        outputs = engine.generate(batch, decoding, lambda *_, **__: None)
        for prompt, output in zip(batch, outputs, strict=True):
            ends = (index + 1 for index, token in enumerate(output) if token in model.eos_ids)
            completions.append(Completion(prompt, output[: next(ends, None)]))
    if force_length or sum(len(one.output) for one in completions) >= MIN_POSITIONS:
        return completions
    return generate_completions(engine, prompts, model, force_length=True)


def _compute_logits(model: Any, completion: Completion) -> Any:
    """[output tokens, vocabulary]."""
    ids = torch.tensor([completion.prompt + completion.output[:-1]])
    return model(ids, use_cache=False, logits_to_keep=len(completion.output)).logits[0]


@torch.no_grad()
def quantize_layers(
    model: Any, layers: Layers, completions: list[Completion], block_size: int
) -> dict[str, Int4Matrix]:
    """Each matrix at int4, rounded to suit its inputs on `completions`."""
    inputs: dict[Any, list[Any]] = {group[0]: [] for group in layers.values()}

    def record_input(layer: Any, arguments: tuple[Any, ...]) -> None:
        inputs[layer].append(arguments[0][0].bfloat16())

    hooks = [layer.register_forward_pre_hook(record_input) for layer in inputs]
    for completion in completions:
        _compute_logits(model, completion)
    for hook in hooks:
        hook.remove()
    return {
        name: quantize_int4(
            torch.cat([layer.weight for layer in group]),
            torch.cat(inputs.pop(group[0])).float(),
            block_size,
        )
        for name, group in layers.items()
    }


def measure_sensitivities(
    model: Any, layers: Layers, matrices: dict[str, Int4Matrix], completions: list[Completion]
) -> tuple[dict[str, float], list[Any]]:
    """The KL divergence that each int4 matrix adds, up to a common factor, and the exact logits.

    It is the Fisher information along the matrix's error: one backward pass of the log probability
    of sampled tokens gives it for all matrices.
    """
    sensitivities = dict.fromkeys(layers, 0.0)
    projections: dict[str, Any] = {}  # [tokens]: the gradient times the error of the output

    def register_hook(name: str, layer: Any, rows: slice) -> Any:
        def watch_gradient(_: Any, arguments: tuple[Any, ...], output: Any) -> None:
            inputs = arguments[0].detach()[0]

            def project_error(gradient: Any) -> None:
                error = inputs @ (matrices[name].dequantize(rows) - layer.weight).T
                projections[name] = projections.get(name, 0) + (gradient[0] * error).sum(1)

            output.requires_grad_().register_hook(project_error)

        return layer.register_forward_hook(watch_gradient)

    hooks = []
    for name, group in layers.items():
        for layer, end in zip(group, accumulate(one.out_features for one in group), strict=True):
            hooks.append(register_hook(name, layer, slice(end - layer.out_features, end)))
    generator, exact_logits = torch.Generator().manual_seed(0), []
    for completion in completions:
        logits = _compute_logits(model, completion)
        exact_logits.append(logits.detach())
        probabilities = exact_logits[-1].softmax(1)
        # A random vector whose covariance is the Fisher matrix of the softmax.
        noise = probabilities.sqrt() * torch.randn(logits.shape, generator=generator).sign()
        logits.backward(noise - probabilities * noise.sum(1, keepdim=True))
        for name in layers:
            sensitivities[name] += float(projections.pop(name).square().sum())
    for hook in hooks:
        hook.remove()
    return sensitivities, exact_logits


def estimate_disagreement(exact: Any, actual: Any) -> Any:
    """[positions]: values whose mean estimates the share of positions with another top token.

    Counting those positions would need ten times as many. The total variation distance at a low
    temperature has nearly the same mean, and every close call contributes to it.
    """
    return ((exact / TEMPERATURE).softmax(1) - (actual / TEMPERATURE).softmax(1)).abs().sum(1) / 2


def measure_error(
    engine: Engine, completions: list[Completion], exact_logits: list[Any], limits: Calibration
) -> float:
    """The error of a speculative target, where 1 is the most that `limits` allow.

    It grows linearly with the KL divergence, as the square of the disagreement does.
    """
    disagreements, divergences = [], []
    for completion, exact in zip(completions, exact_logits, strict=True):
        session = engine.session(completion.prompt, len(completion.output))
        rows = [session.logits().copy()]
        if rest := completion.output[:-1]:
            session.append(rest)
            rows.append(session.logits(len(rest)))
        actual = torch.from_numpy(np.concatenate(rows))
        disagreements.append(estimate_disagreement(exact, actual))
        log_ratios = exact.log_softmax(1) - actual.log_softmax(1)
        divergences.append((exact.softmax(1) * log_ratios).sum(1))
    disagreement, kl = (float(torch.cat(one).mean()) for one in (disagreements, divergences))
    logger.warning("Estimated top-1 agreement %.4f, KL %.4f", 1 - disagreement, kl)
    disagreement *= GENERALIZATION_FACTOR
    return max((disagreement / (1 - limits.min_top1)) ** 2, kl / (limits.max_kl or math.inf))


def select_matrices(
    sensitivities: dict[str, float], sizes: dict[str, int], measure: Callable[[list[str]], float]
) -> list[str]:
    """The most weights, least sensitive first, whose measured error is at most 1.

    The error is close to linear in the summed sensitivity, so interpolation needs few trials.
    """
    names = sorted(sizes, key=lambda name: sensitivities[name] / sizes[name])
    totals = [0, *accumulate(sensitivities[name] for name in names)]
    low, high = totals.count(0) - 1, len(names)
    if (low_error := measure(names[:low])) > TOLERANCE:
        return names[:low] if low_error <= 1 else []
    if (high_error := measure(names)) <= 1:
        return names
    for _ in range(MAX_TRIALS):
        total = np.interp(AIM, [low_error, high_error], [totals[low], totals[high]])
        count = min(int(np.searchsorted(totals, total, "right")), high) - 1
        if count <= low or low_error > TOLERANCE:
            break
        if (error := measure(names[:count])) <= 1:
            low, low_error = count, error
        else:
            high, high_error = count, error
    return names[:low]
