"""Loading a quantized torch artifact. Needs nothing of gensweep, so that it can be copied."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.ao.nn.quantized.dynamic import Linear as DynamicLinear
from transformers.pytorch_utils import Conv1D

# Deprecated, but still the only fast int8 in eager mode on a CPU.
warnings.filterwarnings("ignore", r"(?s).*(torch\.ao\.quantization|quantized tensor creation)")


def restore(model: Any, file: Path, device: str) -> Any:
    """Fill a model that has no weights yet. Every name and shape must match."""
    facts = read_metadata(file)
    with safe_open(file, "pt", device) as stored:
        tensors, metadata = stored.get_tensors(), stored.metadata()
    if not facts["dynamic"]:
        from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

        tensors, left_over = unflatten_tensor_state_dict(tensors, metadata)
        tensors |= left_over
    tensors |= {name: tensors[first] for name, first in facts["tied"].items()}
    replace_conv1d(model)
    scales = {name: tensors.pop(f"{name}.scales") for name in facts["dynamic"]}
    try:
        model.requires_grad_(False).load_state_dict(tensors, strict=True, assign=True)
    except RuntimeError as error:
        raise ValueError(" ".join(str(error).split())) from None
    for name, scale in scales.items():
        model.set_submodule(name, _create_dynamic_linear(model.get_submodule(name), scale))
    return model.to(device).eval()


def read_metadata(file: Path) -> Any:
    with safe_open(file, "pt") as stored:
        return json.loads(stored.metadata()["gensweep"])


def replace_conv1d(model: Any) -> None:
    """GPT-2's Conv1D is a transposed Linear, which no quantizer recognizes."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight = torch.nn.Parameter(layer.weight.T.contiguous())
            linear.bias = layer.bias
            model.set_submodule(name, linear)


def _create_dynamic_linear(stored: Any, scales: torch.Tensor) -> Any:
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    weight = torch._make_per_channel_quantized_tensor(stored.weight, scales, zero_points, 0)
    layer = DynamicLinear(1, 1)  # at full size, this would first pack a blank weight
    layer.out_features, layer.in_features = weight.shape
    layer.set_weight_bias(weight, stored.bias)
    return layer
