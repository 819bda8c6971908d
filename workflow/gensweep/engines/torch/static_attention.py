"""An attention implementation for transformers that never reads a tensor on the host."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from gensweep.core.errors import Unsupported

NAME = "gensweep_static"
MAX_PACKED_QUERIES = 33  # a step that verifies the longest draft


def create_additive_mask(dtype: torch.dtype = torch.float32, **arguments: Any) -> torch.Tensor:
    """[batch, 1, queries, keys]: 0 where a query sees a key, and -inf elsewhere."""
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = sdpa_mask(**arguments)
    if visible.shape[2] > 1:  # padding sees nothing, and a softmax over nothing is NaN
        visible = visible | ~visible.any(-1, keepdim=True)
    mask = torch.full(visible.shape, -torch.inf, dtype=dtype, device=visible.device)
    return mask.masked_fill_(visible, 0)


def compute_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [batch, heads, queries, head_dim]
    key: torch.Tensor,  # [batch, kv_heads, keys, head_dim]
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """[batch, queries, heads, head_dim], and no attention weights."""
    if s_aux is not None:
        raise Unsupported("decode: static has no attention sinks; use decode: generate")
    batch_size, head_count, query_count, head_dim = query.shape
    group_size = head_count // key.shape[1]
    scale = head_dim**-0.5 if scaling is None else scaling
    bias = attention_mask if position_bias is None else attention_mask + position_bias
    is_step = query_count <= MAX_PACKED_QUERIES
    enable_gqa = group_size > 1 and not softcap and _has_decoding_kernel(query)
    if group_size > 1 and not enable_gqa and is_step and position_bias is None:
        # A group's heads become further queries of their shared key head, so nothing is copied.
        query = query.reshape(batch_size, -1, group_size * query_count, head_dim)
        bias = bias.repeat(1, 1, group_size, 1) if query_count > 1 else bias
    elif group_size > 1 and not enable_gqa:
        key, value = (states.repeat_interleave(group_size, 1) for states in (key, value))
    if softcap:
        scores = (query @ key.mT).float() * scale
        scores = torch.tanh(scores / softcap) * softcap
        output = torch.softmax(scores + bias, -1).to(query.dtype) @ value
    else:
        output = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, bias.to(query.dtype), scale=scale, enable_gqa=enable_gqa
        )
    output = output.reshape(batch_size, head_count, query_count, -1)
    return output.transpose(1, 2).contiguous(), None


def _has_decoding_kernel(query: torch.Tensor) -> bool:
    """Whether torch runs cuDNN's kernel for a single query, which is parallel over the keys.

    Other fused kernels take no grouped heads together with a mask.
    """
    return bool(
        query.is_cuda
        and query.dtype != torch.float32
        and query.shape[2] == 1
        and query.shape[3] <= 128
        and torch.cuda.get_device_properties(query.device).major == 9
    )


AttentionInterface.register(NAME, compute_attention)
AttentionMaskInterface.register(NAME, create_additive_mask)
