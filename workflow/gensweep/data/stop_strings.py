"""Where a workload's `stop` strings end an output."""

from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path

from gensweep.core.tokens import Tokens
from gensweep.data.tokenizer import decode_tokens


def decode_until_stop(tokenizer: Path, tokens: Tokens, stop: Sequence[str]) -> str:
    """The output's text, without the first stop string and what follows it."""
    text = decode_tokens(tokenizer, tokens)
    return text[: min((text.index(one) for one in stop if one in text), default=None)]


def count_tokens_until_stop(tokenizer: Path, tokens: Tokens, stop: Sequence[str]) -> int | None:
    """How many tokens it takes to complete a stop string. None if they hold none."""

    def has_stop(count: int) -> bool:
        text = decode_tokens(tokenizer, tokens[:count])
        return any(one in text for one in stop)

    if not stop or not has_stop(len(tokens)):
        return None
    return bisect_left(range(len(tokens)), True, key=has_stop)
