"""`json_match`: whether an output holds the same JSON value as the reference."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

# Numbers become (Decimal,), so that 1 equals 1.0, and does not equal true as Python's 1 does.
_DECODER = json.JSONDecoder(
    parse_int=lambda text: (Decimal(text),), parse_float=lambda text: (Decimal(text),)
)
_FENCE = re.compile(r"```(?:\w*[ \t]*\n|json)?(.*?)(?:```|\Z)", re.DOTALL)
_OPENING_BRACKET = re.compile(r"[\[{]")
_BRACKET_OR_STRING = re.compile(r'[\[\]{}]|"(?:[^"\\\n]|\\.)*+"?')


def _iterate_bracketed(text: str) -> Iterator[str]:
    """Each outermost balanced span. Parts of a malformed or truncated value are not offered."""
    depth = start = index = 0
    while token := (_BRACKET_OR_STRING if depth else _OPENING_BRACKET).search(text, index):
        start, index = start if depth else token.start(), token.end()
        depth += (token[0] in "[{") - (token[0] in "]}")
        if not depth:
            yield text[start:index]


def iterate_json_values(text: str) -> Iterator[Any]:
    """The values in `text`: all of it, its first fenced block, then each object or array."""
    for candidate in (text, *_FENCE.findall(text)[:1], *_iterate_bracketed(text)):
        with suppress(ValueError, ArithmeticError, RecursionError):
            yield _DECODER.decode(candidate)


def score_json_match(reference: str, output: str) -> float | None:
    for expected in iterate_json_values(reference):
        values = (one for one in iterate_json_values(output) if type(one) is type(expected))
        return next((float(value == expected) for value in values), 0.0)
    return None
