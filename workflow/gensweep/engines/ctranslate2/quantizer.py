"""int8 weights whose products cannot saturate.

Without VNNI, x86 multiplies two adjacent weights by unsigned 8-bit activations and adds the two
products in a saturating 16-bit integer (VPMADDUBSW). CTranslate2's own quantizer lets that sum
reach 2 × 127 × 255, twice the limit. 7-bit weights would avoid it; bounding the sum of each pair
does too, and keeps more precision.
"""

from typing import Any

import numpy as np
from ctranslate2.specs.model_spec import NumpyVariable, Variable, visit_spec

MAX_WEIGHT = 127  # also of a pair's sum: rounding adds at most 1, and 128 × 255 is below 2¹⁵
MIN_PEAK = 1e-30  # keeps the scale of an all-zero row finite


def quantize_weights(model_spec: Any) -> None:
    """Replace each matrix that CTranslate2 would quantize by int8 weights and a scale per row."""

    def quantize_layer(layer: Any, name: str, value: Any) -> None:
        is_matrix = name.endswith("/weight") and hasattr(layer, "weight_scale")
        if is_matrix and isinstance(value, Variable):  # an alias is a string
            arrays = quantize_matrix(value.to("float32").numpy())
            layer.weight, layer.weight_scale = map(NumpyVariable, arrays)

    visit_spec(model_spec, quantize_layer)


def quantize_matrix(weights: Any) -> tuple[Any, Any]:
    """The int8 [outputs, inputs] weights, and the factor by which each row was multiplied."""
    pair_sums = weights[:, :-1:2] + weights[:, 1::2]
    peaks = np.maximum(np.abs(weights).max(1), np.abs(pair_sums).max(1, initial=0))
    scales = (MAX_WEIGHT / peaks.clip(MIN_PEAK)).astype(np.float32)
    return np.rint(weights * scales[:, None]).astype(np.int8), scales
