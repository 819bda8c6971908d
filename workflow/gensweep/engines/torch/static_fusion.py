"""Rewriting a transformers model so that a decoding step launches fewer kernels."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_layers import GradientCheckpointingLayer

# Sibling projections that read one input, in the order in which models call them.
PROJECTION_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# The axis of output features in each tensor that a torchao weight holds.
OUTPUT_AXES = {"qdata": 0, "scale": 0, "zero_point": 0, "scale_and_zero": 1}
QUANTIZED_TYPES = ("Int8Tensor", "Float8Tensor", "Int4TilePackedTo4dTensor")


class _FusedProjection(torch.nn.Module):
    """One of several projections of one input. Whichever is called first computes them all."""

    def __init__(
        self, linear: torch.nn.Linear, sizes: list[int], index: int, parts: dict[int, Any]
    ) -> None:
        super().__init__()
        self.linear, self.sizes, self.index, self.parts = linear, sizes, index, parts

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if self.index not in self.parts:
            self.parts.update(enumerate(self.linear(hidden_states).split(self.sizes, -1)))
        return self.parts.pop(self.index)


def fuse_projections(model: torch.nn.Module) -> None:
    """Merge sibling linear layers of a decoder-only model. Small ones cannot saturate memory."""
    for parent in list(model.modules()):
        for names in PROJECTION_GROUPS:
            layers = [getattr(parent, name, None) for name in names]
            linears: list[Any] = [layer for layer in layers if type(layer) is torch.nn.Linear]
            if len(linears) == len(names) and (fused := _merge_linears(linears)):
                sizes = [linear.out_features for linear in linears]
                parts: dict[int, Any] = {}
                for index, name in enumerate(names):
                    setattr(parent, name, _FusedProjection(fused, sizes, index, parts))
                del layers, linears
                torch.cuda.empty_cache()  # or the allocator would keep the model's size twice


def _merge_linears(linears: list[Any]) -> torch.nn.Linear | None:
    kinds = {(type(one.weight), one.in_features, one.bias is None) for one in linears}
    weight = _concatenate_weights([one.weight for one in linears]) if len(kinds) == 1 else None
    if weight is None:
        return None
    fused = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    fused.weight = torch.nn.Parameter(weight, requires_grad=False)
    if linears[0].bias is not None:
        fused.bias = torch.nn.Parameter(torch.cat([one.bias for one in linears]), False)
    return fused


def _concatenate_weights(weights: list[Any]) -> Any:
    """The weights stacked by output feature, or None if their format does not allow that."""
    first = weights[0]
    if type(first) in (torch.Tensor, torch.nn.Parameter):
        return torch.cat(weights)
    is_by_row = type(first).__name__ in QUANTIZED_TYPES and first.block_size[0] == 1
    if not is_by_row or any(weight.shape[0] % 8 for weight in weights):  # int4 pads rows to 8
        return None
    names, attributes = first.__tensor_flatten__()
    tensors = {
        name: torch.cat([getattr(weight, name) for weight in weights], OUTPUT_AXES[name])
        for name in names
    }
    shape = torch.Size((sum(weight.shape[0] for weight in weights), first.shape[1]))
    if "shape" in attributes:
        attributes = {**attributes, "shape": shape}
    return type(first).__tensor_unflatten__(tensors, attributes, shape, None)


def fuse_norms(model: torch.nn.Module) -> None:
    """Use torch's one-kernel RMS norm for each layer that is observed to compute the same."""
    is_standard: dict[type, bool] = {}
    for name, layer in list(model.named_modules()):
        epsilon = getattr(layer, "variance_epsilon", None)
        if epsilon is None or [name for name, _ in layer.named_parameters()] != ["weight"]:
            continue
        fused = torch.nn.RMSNorm(layer.weight.shape, epsilon, device="meta")
        fused.weight = layer.weight
        if type(layer) not in is_standard:
            is_standard[type(layer)] = _are_equivalent(layer, fused)
        if is_standard[type(layer)]:
            model.set_submodule(name, fused)


def _are_equivalent(first: Any, second: Any) -> bool:
    first, second = (copy.deepcopy(layer).float() for layer in (first, second))
    probe = torch.arange(first.weight.numel(), device=first.weight.device).float()
    probe = probe.view(1, 1, *first.weight.shape)
    try:
        return bool(torch.allclose(first(probe), second(probe), rtol=1e-4, atol=1e-5))
    except (TypeError, RuntimeError):  # it takes other arguments or shapes
        return False


class _LayerCache:
    """One layer's part of a cache. It ignores the layer's index, so all layers compile alike."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        return self.layer.update(keys, values)


class LayerCompiler:
    """Compiles each decoder layer and the output layer separately, for use while `is_enabled`.

    Layers of one class share their compiled code, so the time does not grow with the depth.
    """

    def __init__(self, model: Any) -> None:
        self.is_enabled = False
        # Each shape is compiled once. Past torch's default of 8, steps would run uncompiled.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 256)
        # With this tuning, inductor turns a matrix-vector product into a reduction, into which it
        # fuses the neighbouring operations, such as the conversion of int8 weights.
        options = {"coordinate_descent_tuning": model.device.type == "cuda"}
        layers = [
            layer
            for layer in model.get_decoder().modules()
            if isinstance(layer, GradientCheckpointingLayer)
        ]
        for layer in filter(None, [*layers, model.get_output_embeddings()]):
            compiled = torch.compile(layer.forward, dynamic=False, options=options)
            indices = (getattr(module, "layer_idx", None) for module in layer.modules())
            index = next((index for index in indices if index is not None), None)
            layer.forward = partial(self._forward, layer.forward, compiled, index)

    def _forward(
        self,
        plain: Callable[..., Any],
        compiled: Callable[..., Any],
        index: int | None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        if not self.is_enabled:
            return plain(*arguments, **keywords)

        def narrow(value: Any) -> Any:
            is_plain_cache = isinstance(value, Cache) and not isinstance(value, EncoderDecoderCache)
            return (
                _LayerCache(value.layers[index]) if is_plain_cache and index is not None else value
            )

        return compiled(*map(narrow, arguments), **{k: narrow(v) for k, v in keywords.items()})
