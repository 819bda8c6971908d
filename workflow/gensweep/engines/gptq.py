"""GPTQ (arXiv:2210.17323): int4 rounding in which later columns make up for earlier ones' error."""

from dataclasses import dataclass
from typing import Any

import torch

MAX_CODE = 15
DAMPING = 0.5  # of the mean diagonal; high, since there may be fewer tokens than columns
CHUNK_COLUMNS = 64  # whose errors reach the remaining columns in one matrix product
MAX_NORM_RATIO = 10  # of a token's input to the median; the first token's can be 1,000
MIN_SCALE = 1e-12  # for an all-zero block


@dataclass(frozen=True)
class Int4Matrix:
    """A weight is (code − zero point) × scale, with the zero point and scale of its block."""

    codes: Any  # uint8 [rows, blocks, block size]; the last block is padded
    scales: Any  # float32 [rows, blocks, 1]
    zero_points: Any  # uint8 [rows, blocks, 1]
    column_count: int

    def dequantize(self, rows: slice = slice(None)) -> Any:
        """float32 [rows, columns]."""
        blocks = self.codes[rows].float().sub_(self.zero_points[rows]).mul_(self.scales[rows])
        return blocks.flatten(1)[:, : self.column_count]


def quantize_int4(weights: Any, inputs: Any, block_size: int) -> Int4Matrix:
    """Round [rows, columns] `weights` so that the outputs for [tokens, columns] change little."""
    row_count, column_count = weights.shape
    padded = torch.nn.functional.pad(weights, (0, -column_count % block_size))
    low, high = padded.view(row_count, -1, block_size).aminmax(dim=2, keepdim=True)
    scales = ((high.clamp(min=0) - low.clamp(max=0)) / MAX_CODE).clamp(MIN_SCALE)
    zero_points = (-low.clamp(max=0) / scales).round()

    norms = inputs.norm(dim=1, keepdim=True).clamp(MIN_SCALE)
    inputs = inputs * (MAX_NORM_RATIO * norms.median() / norms).clamp(max=1)
    hessian = inputs.T @ inputs
    hessian.diagonal().add_(DAMPING * hessian.diagonal().mean() + MIN_SCALE)
    order = hessian.diagonal().argsort(descending=True)  # the largest inputs are rounded first
    # The upper Cholesky factor of the inverse, from one factorization in reverse order.
    upper = torch.linalg.cholesky(hessian[order.flip(0)][:, order.flip(0)]).flip(0, 1)
    factor = torch.linalg.solve_triangular(upper, torch.eye(column_count), upper=True)
    factor = factor / factor.diagonal()[:, None]

    pending = weights.T[order].contiguous()  # [columns, rows]; a rounded column holds its error
    block_scales, block_zeros = (one[..., 0].T.contiguous() for one in (scales, zero_points))
    codes = torch.zeros(padded.shape[::-1], dtype=torch.uint8)
    for start in range(0, column_count, CHUNK_COLUMNS):
        end = start + CHUNK_COLUMNS
        for index, column in enumerate(order[start:end].tolist(), start):
            scale, zero = block_scales[column // block_size], block_zeros[column // block_size]
            pending[index] -= factor[start:index, index] @ pending[start:index]
            codes[column] = code = (pending[index] / scale + zero).round().clamp(0, MAX_CODE)
            pending[index] -= (code - zero) * scale
        pending[end:] -= factor[start:end, end:].T @ pending[start:end]
    blocks = codes.T.contiguous().view(row_count, -1, block_size)
    return Int4Matrix(blocks, scales, zero_points.to(torch.uint8), column_count)
