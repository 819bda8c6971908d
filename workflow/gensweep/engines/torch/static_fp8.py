"""torchao's fp8 linear layers, with the scales applied outside the matrix product.

Given a scale per row, cuBLAS chooses tiles of 128 rows, which take 30% longer at batch sizes 1 to
32 on an H100. Outside the product, the compiler fuses the scales into the next kernel.
"""

from typing import Any

import torch


class Float8Linear(torch.nn.Module):
    """fp8 weights with a scale per output feature, and fp8 activations with a scale per token."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias  # T5 reads `weight.dtype`
        self.values, self.scales = linear.weight.qdata, linear.weight.scale[:, 0]
        self.unit_scale = self.scales.new_ones(1, 1)

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        rows = hidden_states.flatten(0, -2).float()
        row_maxima = rows.abs().amax(-1, keepdim=True).clamp(min=1e-12)
        row_scales = row_maxima / torch.finfo(self.values.dtype).max
        product = torch._scaled_mm(
            (rows / row_scales).to(self.values.dtype),
            self.values.T,
            self.unit_scale,
            self.unit_scale,
            out_dtype=torch.bfloat16,  # unscaled sums overflow float16
        )
        output = product * row_scales * self.scales
        if self.bias is not None:
            output = output + self.bias
        return output.to(hidden_states.dtype).unflatten(0, hidden_states.shape[:-1])


def replace_fp8_linears(model: torch.nn.Module) -> None:
    """Replace each linear layer that torchao quantized by row, with dynamic activations."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if (
            type(layer) is torch.nn.Linear
            and type(layer.weight).__name__ == "Float8Tensor"
            and layer.weight.act_quant_kwargs
            and layer.weight.scale.shape == (layer.out_features, 1)
        ):
            model.set_submodule(name, Float8Linear(layer))
