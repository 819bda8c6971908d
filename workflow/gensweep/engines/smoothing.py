"""SmoothQuant (arXiv:2211.10438) on a transformers model, before an exporter quantizes it.

A few activation channels are far larger than the rest, and leave the others little of int8's
range. Dividing a channel where it is produced, and multiplying the weights that read it, changes
no float output and moves part of that range into the weights.
"""

from collections.abc import Callable, Iterator
from typing import Any

from gensweep.core.tokens import Tokens

Link = tuple[Any, list[Any]]  # a norm or linear layer, and every linear layer that reads it

# These have Llama's layers, with norms that multiply by their weight.
LLAMA_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3"})
SMOOTHED_TYPES = LLAMA_TYPES | {"t5", "mt5"}
MIN_PEAK = 1e-5  # keeps the factor of an all-zero channel finite
RMS_STRENGTH = 0.35  # 0 changes nothing; 0.5 would make activations and weights equally uneven
MAX_EXPONENT = 4


def measure_peaks(model: Any, texts: list[Tokens]) -> list[Any]:
    """For each link, the largest absolute value of each channel on `texts`."""
    import torch

    statistics = _measure_channels(model, texts, lambda inputs: inputs.abs().amax(0))
    return [torch.stack(peaks).amax(0) for peaks in statistics]


def smooth_by_peak(model: Any, peaks: list[Any], strength: float) -> None:
    """For one scale per token. `strength` is the share of the range moved into the weights."""
    import torch

    def compute_factors(peak: Any, weights: list[Any]) -> Any:
        weight_peak = torch.cat(weights).abs().amax(0)
        return peak.clamp(MIN_PEAK) ** strength / weight_peak.clamp(MIN_PEAK) ** (1 - strength)

    _smooth_channels(model, peaks, compute_factors)


def smooth_by_rms(model: Any, text: Tokens) -> None:
    """For one scale per block. The factors are powers of two, which bf16 applies exactly."""
    import torch

    def measure_rms(inputs: Any) -> Any:
        return inputs[1:].float().square().mean(0).sqrt()  # the first token's values are outliers

    def compute_factors(sizes: list[Any], weights: list[Any]) -> Any:
        weight_size = torch.stack([w.float().square().mean(0) for w in weights]).mean(0).sqrt()
        exponents = RMS_STRENGTH * (sizes[0] / weight_size).log2().nan_to_num(0, 0, 0)
        return 2 ** (exponents - exponents.median()).round().clamp(-MAX_EXPONENT, MAX_EXPONENT)

    _smooth_channels(model, _measure_channels(model, [text], measure_rms), compute_factors)


def _measure_channels(
    model: Any, texts: list[Tokens], measure: Callable[[Any], Any]
) -> list[list[Any]]:
    """By link and text: `measure`, which reduces [tokens, channels] inputs to [channels]."""
    import torch

    model.requires_grad_(False)
    is_t5, links = model.config.is_encoder_decoder, _list_links(model)
    statistics: dict[Any, list[Any]] = {readers[0]: [] for _, readers in links}

    def record_input(layer: Any, inputs: tuple[Any, ...]) -> None:
        statistics[layer].append(measure(inputs[0][0]))

    hooks = [layer.register_forward_pre_hook(record_input) for layer in statistics]
    for text in texts:
        ids = torch.tensor([text])
        model(ids, use_cache=False, **({"labels": ids} if is_t5 else {}))
    for hook in hooks:
        hook.remove()
    return [statistics[readers[0]] for _, readers in links]


def _smooth_channels(
    model: Any, statistics: list[Any], compute_factors: Callable[[Any, list[Any]], Any]
) -> None:
    """`compute_factors` takes a link's item of `statistics`, and its readers' weights."""
    import torch

    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())  # untie the embedding
    model.requires_grad_(False)
    for (writer, readers), statistic in zip(_list_links(model), statistics, strict=True):
        factors = compute_factors(statistic, [reader.weight for reader in readers])
        for weight in writer.parameters():  # [channels], or [channels, inputs]
            weight.div_(factors if weight.ndim == 1 else factors[:, None])
        for reader in readers:
            reader.weight.mul_(factors)


def _list_links(model: Any) -> list[Link]:
    is_t5 = model.config.is_encoder_decoder
    return list(_iterate_t5_links(model) if is_t5 else _iterate_llama_links(model))


def _iterate_t5_links(model: Any) -> Iterator[Link]:
    cross = [block.layer[1] for block in model.decoder.block]
    for layer in cross:
        yield layer.layer_norm, [layer.EncDecAttention.q]
        yield layer.EncDecAttention.v, [layer.EncDecAttention.o]
    attentions = [layer.EncDecAttention for layer in cross]
    yield model.encoder.final_layer_norm, [a.k for a in attentions] + [a.v for a in attentions]
    yield model.decoder.final_layer_norm, [model.lm_head]
    for block in [*model.encoder.block, *model.decoder.block]:
        attention, dense = block.layer[0].SelfAttention, block.layer[-1].DenseReluDense
        yield block.layer[0].layer_norm, [attention.q, attention.k, attention.v]
        yield attention.v, [attention.o]
        if model.config.is_gated_act:
            yield block.layer[-1].layer_norm, [dense.wi_0, dense.wi_1]
            yield dense.wi_1, [dense.wo]
        else:
            yield block.layer[-1].layer_norm, [dense.wi]
            if model.config.dense_act_fn == "relu":  # which commutes with a positive scale
                yield dense.wi, [dense.wo]


def _iterate_llama_links(model: Any) -> Iterator[Link]:
    yield model.model.norm, [model.lm_head]
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        yield layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]
        yield layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]
        yield mlp.up_proj, [mlp.down_proj]
