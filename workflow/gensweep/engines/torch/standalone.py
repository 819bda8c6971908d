"""`decode: static` for a model that the caller has loaded, outside a sweep."""

from collections.abc import Callable
from typing import Any

from gensweep.core.errors import Unsupported
from gensweep.core.tokens import Tokens, truncate_at_eos
from gensweep.engines.base import Decoding
from gensweep.engines.model_info import parse_model_info
from gensweep.engines.torch.static import StaticDecoder


def wrap_static(model: Any, compile: bool = False) -> Callable[..., list[Tokens]]:
    """A function `generate(prompts, max_new_tokens, **decoding)` that returns the new ids.

    `prompts` are unpadded lists of token ids. `decoding` takes temperature, top_k, top_p,
    repetition_penalty and seed. The transformers `model` is rewritten in place, so use it only
    through the function.
    """
    info = parse_model_info(model.config.to_dict(), model.generation_config.to_dict())
    if info.first_token_id is not None:
        raise Unsupported("static decoding does not apply this model's forced_bos_token_id")
    decoder = StaticDecoder(model.eval(), info, compile)

    def generate(prompts: list[Tokens], max_new_tokens: int, **decoding: Any) -> list[Tokens]:
        request = Decoding(max_new_tokens, **decoding)
        rows = decoder.generate(prompts, request, lambda row=None, tokens=1, at=None: None)
        return [truncate_at_eos(row, info.eos_ids) for row in rows]

    return generate
