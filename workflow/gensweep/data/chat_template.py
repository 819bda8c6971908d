"""Applying a model's chat template, and recognizing text to which it was already applied."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from gensweep.core.errors import UserError

# What `strftime_now` gives, so that a prompt is the same on every day. Llama 3's default date.
TEMPLATE_DATE = datetime(2024, 7, 26)
DATE_DIRECTIVES = (*(f"%{code}" for code in "aAbBcdeFHIjmMpSTxXyYzZ"), "%-d", "%-m")
# Shadows transformers' function of that name. Templates receive only data, never a callable.
STRFTIME_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace({code!r}, {TEMPLATE_DATE.strftime(code)!r})" for code in DATE_DIRECTIVES)
    + " }}{% endmacro %}\n"
)
PLACEHOLDER = "GENSWEEP_CONTENT"
# Templates concatenate fields that a message may lack, so Python's errors are theirs too.
RENDERING_ERRORS = (TemplateError, TypeError, ValueError)

Objects = list[dict[str, Any]]


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's template, with the model's `chat_template_kwargs`."""

    tokenizer: Any
    variables: Mapping[str, Any] = field(default_factory=dict)

    def render(self, messages: Objects, tools: Objects | None = None) -> str:
        """The prompt's text, up to where the assistant's turn begins."""
        source = self.tokenizer.get_chat_template(tools=tools or None)
        return str(
            self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=True,
                tokenize=False,
                chat_template=STRFTIME_MACRO + source if "strftime_now" in source else source,
                **self.variables,
            )
        )

    def check_variables(self) -> None:
        """Refuse a variable that the template never reads, since it would have no effect."""
        words = set(re.findall(r"\w+", str(self.tokenizer.chat_template or "")))
        for name in self.variables.keys() - words:
            near = get_close_matches(name, words, n=1, cutoff=0.7)
            fix = f"Did you mean {near[0]!r}?" if near else "Remove it."
            raise UserError(
                f"chat_template_kwargs.{name}: the model has no chat template that reads it. {fix}"
            )

    def is_applied(self, text: str) -> bool:
        """Whether `text` is already this template's output, as in a log of prompts."""
        bos = self.tokenizer.bos_token or ""
        body = text.lstrip().removeprefix(bos).lstrip()
        for opening, closing in self._delimiters:
            if token := self._find_turn_token(opening, closing):
                if text.lstrip().startswith(token) or body.startswith(token):
                    return True
                continue
            marker = opening.removeprefix(bos).strip()  # plain text, such as "[INST]"
            has_opening = (bos and text.startswith(bos)) or (marker and body.startswith(marker))
            if has_opening and closing.strip() and body.rstrip().endswith(closing.strip()):
                return True
        return False

    def add_missing_bos(self, text: str) -> str:
        """Text that `is_applied`, with the template's BOS token if a log has left it out."""
        bos = self.tokenizer.bos_token or ""
        has_bos = any(opening.startswith(bos) for opening, _ in self._delimiters)
        return bos + text if has_bos and not text.lstrip().startswith(bos) else text

    @cached_property
    def _delimiters(self) -> list[tuple[str, str]]:
        """The text before the first turn's content and after the last one's, by first role."""
        delimiters = []
        for roles in (["user"], ["system", "user"]):
            with suppress(*RENDERING_ERRORS):
                text = self.render([{"role": role, "content": PLACEHOLDER} for role in roles])
                parts = text.split(PLACEHOLDER)
                delimiters.append((parts[0], parts[-1]))
        return delimiters

    @cached_property
    def _added_tokens(self) -> list[str]:
        return [token for token in self.tokenizer.get_added_vocab() if token.strip()]

    def _find_turn_token(self, opening: str, closing: str) -> str | None:
        """The added token that opens a turn, such as <|im_start|>. It may also be the BOS token."""
        bos = self.tokenizer.bos_token or ""
        start = (opening if bos in closing else opening.removeprefix(bos)).lstrip()
        return max(filter(start.startswith, self._added_tokens), key=len, default=None)
