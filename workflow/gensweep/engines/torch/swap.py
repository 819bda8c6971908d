"""Giving a loaded model a new adapter's weights in place, so that compiled graphs stay valid."""

from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict

from gensweep.engines.adapters import attach_adapter, load_merged_model, read_adapter
from gensweep.engines.base import FLOAT_TYPES, Setup
from gensweep.engines.torch import quantized


class AttachedAdapter:
    """An unmerged adapter, whose layers peft has put into `model`."""

    def __init__(self, model: Any, adapter: Path) -> None:
        self.peft_model = attach_adapter(model, adapter)
        self.layout = _get_layout(*read_adapter(adapter))

    def swap_weights(self, adapter: Path) -> bool:
        """False, with nothing changed, unless `adapter` has the same config and tensor shapes."""
        config, weights = read_adapter(adapter)
        if _get_layout(config, weights) != self.layout:
            return False
        set_peft_model_state_dict(self.peft_model, weights)
        return True


def _get_layout(config: Any, weights: dict[str, Any]) -> object:
    return config, {name: weight.shape for name, weight in weights.items()}


@torch.no_grad()
def swap_merged_weights(model: Any, base: Path, adapter: Path, setup: Setup) -> bool:
    """False, with nothing changed, if `adapter` separates weights that `model` has tied."""
    merged = load_merged_model(base, adapter, setup.model)
    if setup.precision not in FLOAT_TYPES:
        quantized.quantize(merged, setup.precision, "cpu")
    weights = merged.state_dict()
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first_name = first_names.setdefault(parameter.data_ptr(), name)
        if first_name != name and not torch.equal(weights[first_name], weights[name]):
            return False
    model.load_state_dict(weights)
    return True
