"""The tensors of one batch shape, and the prefill and the step that update them in place."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from gensweep.core.tokens import Tokens
from gensweep.engines.torch.inputs import get_cache_keyword, pad_prompts
from gensweep.engines.torch.static_cache import CacheMemory, Cursor, SharedStaticLayer


@dataclass(frozen=True)
class Shape:
    """What decides the sizes of a state's tensors."""

    batch_size: int
    capacity: int  # positions of the decoder
    source_width: int  # positions of the encoder; 0 for a decoder-only model

    @property
    def slot_count(self) -> int:
        """Batch × positions in the larger of its caches."""
        return self.batch_size * max(self.capacity, self.source_width)


class StaticState:
    """Rows are padded on the left, so that they all write to the same index of the cache."""

    def __init__(
        self, model: Any, layer_count: int, shape: Shape, memory: CacheMemory, slot_count: int
    ) -> None:
        self.model, self.shape = model, shape
        batch_size, capacity = shape.batch_size, shape.capacity

        def allocate(*size: int, dtype: torch.dtype = torch.long) -> torch.Tensor:
            return torch.zeros(size, dtype=dtype, device=model.device)

        def create_cache(name: str, length: int) -> Cache:
            layers = [
                SharedStaticLayer(length, self.cursor, memory, (name, index), slot_count)
                for index in range(layer_count)
            ]
            return Cache(layers=layers)

        self.cursor = Cursor(allocate())
        self.history = allocate(batch_size, capacity)  # the decoder's tokens
        self.mask = allocate(batch_size, capacity, dtype=torch.bool)  # false for padding
        self.padding = allocate(batch_size, 1)  # its length in each row
        self.tokens = allocate(batch_size, 1)  # chosen, and not yet read by the model
        self.inputs = allocate(1, capacity)  # a session's appended tokens
        self.is_finished = allocate(batch_size, dtype=torch.bool)
        self.cache = create_cache("self", capacity)
        if shape.source_width:
            self.source = allocate(batch_size, shape.source_width)
            self.source_mask = allocate(batch_size, shape.source_width, dtype=torch.bool)
            self.encoded: torch.Tensor | None = None
            self.cache = EncoderDecoderCache(self.cache, create_cache("cross", shape.source_width))
        parameters = inspect.signature(model.forward).parameters
        self._prunes_logits = "logits_to_keep" in parameters
        self._cache_keyword = get_cache_keyword(model)

    def load_prompts(self, prompts: list[Tokens], width: int, start_id: int | None) -> None:
        """Copy the prompts to the device. The decoder's prefill reads `width` tokens."""
        if self.shape.source_width:
            ids, mask = pad_prompts(prompts, left=False, width=self.shape.source_width)
            self.source.copy_(torch.tensor(ids))
            self.source_mask.copy_(torch.tensor(mask))
            assert start_id is not None
            prompts = [[start_id]] * len(prompts)
        ids, mask = (torch.tensor(rows) for rows in pad_prompts(prompts, left=True, width=width))
        rest = (-1, self.shape.capacity - width)
        # Unwritten positions repeat a token of their row, which a repetition penalty counts once.
        self.history.copy_(torch.cat([ids, ids[:, :1].expand(rest)], 1))
        self.mask.copy_(torch.cat([mask, mask[:, -1:].expand(rest)], 1))
        self.padding.copy_(width - mask.sum(1, keepdim=True))

    def prefill(self, width: int) -> torch.Tensor:
        """Read the loaded prompts, and return the [batch, 1, vocabulary] logits after them."""
        self.cursor.indices = None
        self.is_finished.zero_()
        if self.shape.source_width:
            encoder = self.model.get_encoder()
            encoded = encoder(input_ids=self.source, attention_mask=self.source_mask)[0]
            self.encoded = encoded.clone() if self.encoded is None else self.encoded.copy_(encoded)
            self.cache.is_updated.update(dict.fromkeys(self.cache.is_updated, False))
        indices = torch.arange(width, device=self.history.device)
        logits = self._run_model(self.history[:, :width], indices, self.mask[:, :width], 1)
        self.cursor.length.fill_(width)
        return logits

    def step(self, tokens: torch.Tensor, row_count: int) -> torch.Tensor:
        """Read [batch, count] tokens, and return the logits after the last `row_count`."""
        indices = self.cursor.length + torch.arange(tokens.shape[1], device=tokens.device)
        self.cursor.indices = indices
        self.history.index_copy_(1, indices, tokens)
        logits = self._run_model(tokens, indices, self.mask, row_count)
        self.cursor.length.add_(tokens.shape[1])
        return logits

    def _run_model(
        self, tokens: torch.Tensor, indices: torch.Tensor, mask: torch.Tensor, row_count: int
    ) -> torch.Tensor:
        inputs: dict[str, Any] = {self._cache_keyword: self.cache, "use_cache": True}
        if self.shape.source_width:
            inputs["encoder_outputs"] = BaseModelOutput(self.encoded)
            inputs |= {"decoder_input_ids": tokens, "attention_mask": self.source_mask}
        else:
            inputs["position_ids"] = (indices - self.padding).clamp_(min=0)
            inputs |= {"input_ids": tokens, "attention_mask": mask}
        if self._prunes_logits:
            inputs["logits_to_keep"] = row_count
        return self.model(**inputs).logits[:, -row_count:]
