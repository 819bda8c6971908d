"""A KV cache whose tensors keep their addresses, as CUDA graphs require."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import StaticLayer


def round_up_to_bucket(length: int, smallest: int) -> int:
    """The least of `smallest` × 1, 2, 3, 4, 6, 8, 12, ... that holds `length`."""
    multiple = max(1, -(-length // smallest))
    granularity = 1 << max(0, (multiple - 1).bit_length() - 2)
    return smallest * granularity * -(-multiple // granularity)


@dataclass
class Cursor:
    """Where the layers of one cache write. They share it, so a step advances it once."""

    length: torch.Tensor  # positions that are filled, padding included
    indices: torch.Tensor | None = None  # that this step writes; None in a prefill


class CacheMemory:
    """One allocation per tensor of the cache, which every shape views in turn."""

    def __init__(self) -> None:
        self._tensors: dict[object, torch.Tensor] = {}

    def view(self, key: object, like: torch.Tensor, length: int, slot_count: int) -> torch.Tensor:
        """[batch, heads, length, head_dim], in an allocation of `slot_count` batch × positions."""
        batch_size, head_count, _, head_dim = like.shape
        if key not in self._tensors:
            self._tensors[key] = like.new_zeros(slot_count * head_count * head_dim)
        shape = torch.Size((batch_size, head_count, length, head_dim))
        return self._tensors[key][: shape.numel()].view(shape).detach()


class SharedStaticLayer(StaticLayer):
    """Keeps every position, also for a sliding window, which the attention mask applies."""

    def __init__(
        self, length: int, cursor: Cursor, memory: CacheMemory, key: object, slot_count: int
    ) -> None:
        super().__init__(max_cache_len=length)
        self.cursor, self.memory, self.key, self.slot_count = cursor, memory, key, slot_count

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.keys, self.values = (
            self.memory.view((self.key, kind), like, self.max_cache_len, self.slot_count)
            for kind, like in enumerate((key_states, value_states))
        )
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.cursor.indices is not None:
            self.keys.index_copy_(2, self.cursor.indices, key_states)
            self.values.index_copy_(2, self.cursor.indices, value_states)
            return self.keys, self.values
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        width = key_states.shape[2]
        for stored, new in ((self.keys, key_states), (self.values, value_states)):
            stored[:, :, :width] = new
            stored[:, :, width:] = 0  # a mask does not hide an earlier call's NaN
        return key_states, value_states

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return query_length if self.cursor.indices is None else self.max_cache_len, 0

    def get_seq_length(self) -> Any:
        return 0 if self.cursor.indices is None else self.cursor.length
