"""Quantizing a transformers model, and saving it as one safetensors file."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.ao.nn.quantized.dynamic import Linear as DynamicLinear

from gensweep.engines.torch.restore import read_metadata, replace_conv1d

FILE = "quantized.safetensors"
INT4_GROUP = 32


def quantize(model: Any, precision: str, device: str) -> None:
    """Quantize every linear layer in place, the output layer included."""
    replace_conv1d(model)
    spared = set(model.get_encoder().modules()) if precision == "int8_decoder_dynamic" else set()
    names = {
        name
        for name, layer in model.named_modules()
        if type(layer) is torch.nn.Linear and layer not in spared
    }
    if precision.endswith("dynamic"):
        config = torch.ao.quantization.per_channel_dynamic_qconfig
        torch.ao.quantization.quantize_dynamic(model, dict.fromkeys(names, config), inplace=True)
        return
    from torchao.quantization import (
        Float8DynamicActivationFloat8WeightConfig,
        Int4WeightOnlyConfig,
        Int8WeightOnlyConfig,
        PerRow,
        quantize_,
    )

    # set_inductor_config would switch TF32 on for the whole process.
    if precision == "int8":
        config = Int8WeightOnlyConfig(version=2, set_inductor_config=False)
    elif precision == "fp8":
        config = Float8DynamicActivationFloat8WeightConfig(
            granularity=PerRow(), set_inductor_config=False
        )
    else:
        config = Int4WeightOnlyConfig(
            INT4_GROUP, int4_packing_format="tile_packed_to_4d", set_inductor_config=False
        )
    quantize_(model, config, lambda _, name: name in names, device=device)


def save(model: Any, file: Path, precision: str) -> None:
    dynamic = {name: m for name, m in model.named_modules() if isinstance(m, DynamicLinear)}
    tensors, tied = {}, {}
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.rpartition(".")[0].removesuffix("._packed_params") in dynamic:
            continue
        if first_names.setdefault(id(tensor), name) == name:
            tensors[name] = tensor.detach()
        else:
            tied[name] = first_names[id(tensor)]
    for name, layer in dynamic.items():
        tensors[f"{name}.weight"] = layer.weight().int_repr()
        tensors[f"{name}.scales"] = layer.weight().q_per_channel_scales()
        if layer.bias() is not None:
            tensors[f"{name}.bias"] = layer.bias().detach()
    facts = {
        "precision": precision,
        "scheme": _describe_scheme(model, precision),
        "quantized_share": _compute_quantized_share(model, tensors),
        "dynamic": list(dynamic),
        "tied": tied,
    }
    metadata: dict[str, str] = {}
    if not dynamic:
        from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

        tensors, metadata = flatten_tensor_state_dict(tensors)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, file, {**metadata, "gensweep": json.dumps(facts)})


def read_precision(file: Path) -> str:
    return str(read_metadata(file)["precision"])


def describe(file: Path) -> tuple[str, float]:
    """The scheme, and the quantized share of the matrix-multiply weights."""
    facts = read_metadata(file)
    return facts["scheme"], facts["quantized_share"]


def _describe_scheme(model: Any, precision: str) -> str:
    activations = "bf16" if model.dtype == torch.bfloat16 else "fp32"
    dynamic = "int8 weights per channel, dynamic int8 activations per tensor"
    return {
        "int8_dynamic": dynamic,
        "int8_decoder_dynamic": f"{dynamic}, fp32 encoder",
        "int8": f"int8 weights per channel, {activations} activations",
        "fp8": "fp8 (e4m3) weights per channel, dynamic fp8 activations per token",
        "int4": f"int4 weights, group {INT4_GROUP}, {activations} activations",
    }[precision]


def _compute_quantized_share(model: Any, tensors: dict[str, torch.Tensor]) -> float:
    """Counts every matrix but the embeddings, so that fused experts show up as unquantized."""
    lookups = {f"{name}.weight" for name, m in model.named_modules() if hasattr(m, "padding_idx")}
    matrices = [t for name, t in tensors.items() if t.ndim >= 2 and name not in lookups]
    floats = [t for t in matrices if type(t) is torch.Tensor and t.is_floating_point()]
    return float(1 - sum(t.numel() for t in floats) / sum(t.numel() for t in matrices))
