"""Turning records and running text into token ids, with the model's own tokenizer."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from gensweep.core.errors import UserError
from gensweep.core.records import Prompt
from gensweep.core.tokens import Tokens
from gensweep.data.chat_template import RENDERING_ERRORS, ChatTemplate, Objects
from gensweep.data.record import Record

ROW_STRIDE = 61  # tokens between the starts of a batch's grid prompts, so that none share a prefix


@dataclass(frozen=True)
class Encoder:
    """Encodes records, with or without a chat template."""

    tokenizer: Any
    template: ChatTemplate | None
    max_tokens: int | None

    def encode_record(self, record: Record) -> Prompt:
        """The record as the model will see it, shortened if need be."""
        encode = partial(self._select_encoding(record), record)
        prompt = encode(record.messages)
        if not prompt.tokens:
            raise UserError(f"record {record.id + 1} has no tokens under this model's tokenizer.")
        limit = self.max_tokens
        if limit is None or len(prompt.tokens) <= limit:
            return prompt
        messages = _truncate_messages(record, limit, lambda kept: len(encode(kept).tokens) <= limit)
        return replace(encode(messages), truncated=True)

    def _select_encoding(self, record: Record) -> Callable[[Record, Objects], Prompt]:
        if not self.template:
            return self._encode_plain
        *earlier, last = record.messages
        is_single = all(turn["role"] == "system" for turn in earlier)
        if not (is_single and self.template.is_applied(_get_text(last))):
            return partial(self._encode_chat, self.template)
        if earlier or record.tools:
            raise UserError(
                f"record {record.id + 1} already holds the model's chat template, so a system "
                "message or tools cannot be added. Remove them, or give the bare prompt."
            )
        return partial(self._encode_rendered, self.template)

    def _encode_chat(self, template: ChatTemplate, record: Record, messages: Objects) -> Prompt:
        bos = self.tokenizer.bos_token
        messages = [
            turn | {"content": turn["content"].removeprefix(bos)}
            if bos and _get_text(turn).startswith(bos)
            else turn
            for turn in messages
        ]
        try:
            text = template.render(messages, record.tools)
        except RENDERING_ERRORS as error:
            raise UserError(
                f"the model's chat template refuses record {record.id + 1}: {error}. "
                "Change the records, or set `chat_template: false`."
            ) from None
        tools = record.tools or None
        return Prompt(record.id, self._tokenize(text), text, messages=messages, tools=tools)

    def _encode_rendered(self, template: ChatTemplate, record: Record, messages: Objects) -> Prompt:
        text = template.add_missing_bos(_get_text(messages[0]))
        return Prompt(record.id, self._tokenize(text), text)

    def _encode_plain(self, record: Record, messages: Objects) -> Prompt:
        text = _format_transcript(messages, record.tools)
        tokens, (before, after) = self._tokenize(text), self._special_tokens
        if tokens[: len(before)] != before:
            tokens = before + tokens
        if tokens[len(tokens) - len(after) :] != after:
            tokens = tokens + after
        return Prompt(record.id, tokens, text)

    def _tokenize(self, text: str) -> Tokens:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    @cached_property
    def _special_tokens(self) -> tuple[Tokens, Tokens]:
        return _find_special_tokens(self.tokenizer)


def _get_text(turn: dict[str, Any]) -> str:
    return turn.get("content") or ""  # a turn with tool_calls may have none


def _format_transcript(messages: Objects, tools: Objects | None) -> str:
    """A conversation as text, for a model without a chat template."""
    if len(messages) == 1 and not tools:
        return _get_text(messages[0])
    lines = [f"tools: {json.dumps(tools, ensure_ascii=False)}"] if tools else []
    for turn in messages:
        calls = json.dumps(turn["tool_calls"], ensure_ascii=False) if turn.get("tool_calls") else ""
        lines.append(f"{turn['role']}: {' '.join(filter(None, (_get_text(turn), calls)))}")
    return "\n".join([*lines, "assistant:"])


def _truncate_messages(record: Record, limit: int, fits: Callable[[Objects], bool]) -> Objects:
    """Drops the oldest exchanges, then the schema's end or else the middle of the last turns."""
    messages, schema = record.messages, record.shorten

    def keep_from(start: int) -> Objects:
        return [turn for turn in messages[:start] if turn["role"] == "system"] + messages[start:]

    starts = [index for index, turn in enumerate(messages) if turn["role"] == "user"] or [0]
    first_fitting = bisect_left(starts, True, key=lambda start: fits(keep_from(start)))
    if first_fitting < len(starts):
        return keep_from(starts[first_fitting])
    exchange = keep_from(starts[-1])  # the last user turn, with any tool calls and results after it

    def truncate_turn(length: int, turn: dict[str, Any]) -> dict[str, Any]:
        text = _get_text(turn)
        if turn["role"] == "system" or len(text) <= length:
            return turn
        if schema:
            return turn | {"content": text.replace(schema, schema[:length], 1)}
        return turn | {"content": text[: length // 2] + text[len(text) - (length + 1) // 2 :]}

    def truncate_to(length: int) -> Objects:
        return [truncate_turn(length, turn) for turn in exchange]

    lengths = range(len(schema) if schema else max(len(_get_text(turn)) for turn in exchange))
    too_long = bisect_left(lengths, True, key=lambda length: not fits(truncate_to(length)))
    if too_long < (1 if schema else 2):
        raise UserError(
            f"record {record.id + 1} does not fit in max_input_tokens ({limit}), even "
            f"without {'its schema' if schema else 'its text'}. Raise max_input_tokens."
        )
    return truncate_to(too_long - 1)


def make_grid_prompts(
    tokenizer: Any, passages: Iterable[str], length: int, rows: int, allow_fewer: bool = False
) -> list[Prompt]:
    """`rows` prompts of exactly `length` ids. They are cut as ids, and never encoded again."""
    before, after = _find_special_tokens(tokenizer)
    if length <= len(before) + len(after):
        before, after = [], []
    body = length - len(before) - len(after)
    needed = body + (rows - 1) * ROW_STRIDE
    ids: Tokens = []
    for passage in passages:
        ids += tokenizer(f"{passage}\n\n", add_special_tokens=False)["input_ids"]
        if len(ids) >= needed:
            break
    if allow_fewer:
        rows = max(1, min(rows, len(ids) - body + 1))
    stride = min(ROW_STRIDE, (len(ids) - body) // max(1, rows - 1))
    if len(ids) < body + rows - 1:
        raise UserError(
            f"prompt_tokens: {length} needs more text than the {len(ids):,} tokens at hand. "
            "Give the workload a longer `dataset`."
        )
    cuts = [before + ids[row * stride : row * stride + body] + after for row in range(rows)]
    return [Prompt(row, cut, tokenizer.decode(cut)) for row, cut in enumerate(cuts)]


def _find_special_tokens(tokenizer: Any) -> tuple[Tokens, Tokens]:
    """What the tokenizer puts before and after a text."""
    bare, full = (tokenizer("text", add_special_tokens=add)["input_ids"] for add in (False, True))
    start = full.index(bare[0])
    return full[:start], full[start + len(bare) :]
