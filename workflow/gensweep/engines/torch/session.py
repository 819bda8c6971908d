"""One sequence on a transformers model, a step at a time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
)

from gensweep.core.tokens import Tokens
from gensweep.engines.base import ModelInfo
from gensweep.engines.torch.inputs import get_cache_keyword

if TYPE_CHECKING:
    from gensweep.engines.base import Logits


class TorchSession:
    rows: torch.Tensor  # the last step's logits

    def __init__(self, model: Any, prompt: Tokens, info: ModelInfo, verifies: bool) -> None:
        self.model = model
        self.verifies = verifies
        self.cache_keyword = get_cache_keyword(model)
        self.prunes = model._supports_logits_to_keep()
        self.cache = create_rewindable_cache(model.config)
        self.ids_name = "input_ids"
        self.encoded: dict[str, Any] = {}
        if info.encoder_decoder:
            assert info.decoder_start_id is not None
            with torch.no_grad():
                self.encoded["encoder_outputs"] = model.get_encoder()(
                    input_ids=self._convert_to_tensor(prompt)
                )
            self.cache = EncoderDecoderCache(self.cache, create_rewindable_cache(model.config))
            self.ids_name = "decoder_input_ids"
            prompt = [info.decoder_start_id]
        self._run_step(prompt, rows=1)
        if info.first_token_id is not None:
            self.rows = torch.full_like(self.rows, -torch.inf)
            self.rows[:, info.first_token_id] = 0

    def append(self, tokens: Tokens) -> None:
        self._run_step(tokens, rows=len(tokens) if self.verifies else 1)

    def logits(self, count: int = 1) -> Logits:
        if count > len(self.rows):  # the prefill computed only its last row
            self.rewind(count)
            self._run_step(self.tokens[-count:], rows=count)
        logits: Logits = self.rows[-count:].float().cpu().numpy()
        return logits

    def rewind(self, count: int) -> None:
        if count:
            self.cache.crop(-count)

    def _run_step(self, tokens: Tokens, rows: int) -> None:
        inputs = {
            self.ids_name: self._convert_to_tensor(tokens),
            self.cache_keyword: self.cache,
            **self.encoded,
        }
        if self.prunes:
            inputs["logits_to_keep"] = rows
        with torch.no_grad():
            self.rows = self.model(**inputs, use_cache=True).logits[0]
        self.tokens = list(tokens)

    def _convert_to_tensor(self, tokens: Tokens) -> torch.Tensor:
        return torch.tensor([tokens], device=self.model.device)


def create_rewindable_cache(config: Any) -> Any:
    """A sliding-window layer drops the keys that a rewind needs back. A full layer keeps them,
    and the model's attention mask still applies the window."""
    cache = DynamicCache(config=config.get_text_config(decoder=True))
    cache.layers = [
        DynamicLayer() if type(layer) is DynamicSlidingWindowLayer else layer
        for layer in cache.layers
    ]
    return cache
