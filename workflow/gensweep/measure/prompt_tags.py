"""Making each repeat of a prompt new to a server's prefix cache.

A tag goes where the prompts begin to differ. What they all share, such as a system prompt, stays
a common prefix, as it is in real traffic.
"""

import os
import random
import re
from dataclasses import replace
from pathlib import Path

from gensweep.core.records import Prompt
from gensweep.data.tokenizer import load_tokenizer

REPLACED_TOKENS = 6  # of a prompt whose length is exact


class PromptTagger:
    """For one prompt set."""

    def __init__(
        self, prompts: list[Prompt], tokenizer: Path, is_grid: bool, rng: random.Random
    ) -> None:
        self.tokenizer, self.is_grid, self.rng = load_tokenizer(tokenizer), is_grid, rng
        texts = sorted({prompt.text for prompt in prompts})
        shared = os.path.commonprefix(texts)  # noqa: RUF071
        self.shared_length = len(shared) if len(texts) > 1 else None

    def tag_prompt(self, prompt: Prompt) -> Prompt:
        """`prompt` with a tag that no earlier request has had."""
        if self.is_grid:
            return self._replace_first_tokens(prompt)
        tag, text, messages = f"[{self.rng.randrange(10**5, 10**6)}] ", prompt.text, prompt.messages
        index, start, content = self._find_first_own_message(prompt)
        shared = content[: max(0, (self.shared_length or 0) - start)]
        offset = len(re.sub(r"\S*\Z", "", shared[-200:])) + max(0, len(shared) - 200)
        text = text[: start + offset] + tag + text[start + offset :]
        if messages and index is not None:
            tagged = {**messages[index], "content": content[:offset] + tag + content[offset:]}
            messages = [*messages[:index], tagged, *messages[index + 1 :]]
        has_added_tokens = (
            self.tokenizer.encode(prompt.text, add_special_tokens=False).ids != prompt.tokens
        )
        tokens = self.tokenizer.encode(text, add_special_tokens=has_added_tokens).ids
        return replace(prompt, tokens=tokens, text=text, messages=messages)

    def _find_first_own_message(self, prompt: Prompt) -> tuple[int | None, int, str]:
        """The first message that is not wholly shared: its index, its start in the text, and it."""
        found: tuple[int | None, int, str] = None, 0, prompt.text
        end = 0
        for index, message in enumerate(prompt.messages or ()):
            content = str(message.get("content") or "").strip()
            # The last message is sought from the end, since a template's own text may contain it.
            is_last = index == len(prompt.messages or ()) - 1
            start = prompt.text.rfind(content) if is_last else prompt.text.find(content, end)
            if content and start >= 0:
                found, end = (index, start, content), start + len(content)
                is_own = end > self.shared_length if self.shared_length else None
                if is_own or (is_own is None and message["role"] != "system"):
                    break
        return found

    def _replace_first_tokens(self, prompt: Prompt) -> Prompt:
        special = self.tokenizer.get_added_tokens_decoder()
        pool = sorted({token for token in prompt.tokens if token not in special})
        tokens = list(prompt.tokens)
        ordinary = [index for index, token in enumerate(tokens) if token not in special]
        for index in ordinary[:REPLACED_TOKENS]:
            tokens[index] = self.rng.choice(pool)
        text = self.tokenizer.decode(tokens, skip_special_tokens=False)
        return replace(prompt, tokens=tokens, text=text)
