"""Separates a reasoning model's answer from the thinking block before it."""

import re

_NAMES = "(?:think|thinking|thought|reasoning|seed:think)"
_OPENING = rf"<{_NAMES}>|\[THINK\]"
_CLOSING_TAG = re.compile(rf"</{_NAMES}>|\[/THINK\]")
_LEADING_OPENING_TAG = re.compile(rf"\s*(?:{_OPENING})")
_TRAILING_OPENING_TAG = re.compile(rf"(?:{_OPENING})\s*\Z")


def extract_answer(text: str) -> str:
    """The text after the last closing tag, whose opening tag may have been in the prompt."""
    *blocks, answer = _CLOSING_TAG.split(text)
    return answer.lstrip("\n") if blocks else answer


def is_reasoning_unfinished(prompt_text: str, output_text: str) -> bool:
    """Whether the output ends inside a thinking block, or right after one with no answer.

    `prompt_text` is the prompt as the chat template rendered it, which may open the block.
    """
    answer = extract_answer(output_text)
    if _LEADING_OPENING_TAG.match(answer):
        return True
    if _CLOSING_TAG.search(output_text):
        return not answer.strip()
    return _TRAILING_OPENING_TAG.search(prompt_text) is not None
