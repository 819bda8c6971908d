"""Prompts for servers that take text, and may add a BOS token when they tokenize it."""

from collections.abc import Callable

from gensweep.core.model_files import read_configs
from gensweep.servers.base import Launch
from gensweep.servers.messages import Request

PROBE_TEXT = "the"


class TextPrompts:
    """Renders text that the server turns into a request's own tokens."""

    def __init__(self, launch: Launch, count_prompt_tokens: Callable[[str], int | None]) -> None:
        """`count_prompt_tokens` sends the server a text, and returns the count that it reports."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(launch.tokenizer_file))
        bare_ids = tokenizer.encode(PROBE_TEXT, add_special_tokens=False).ids
        first_id = tokenizer.encode(PROBE_TEXT).ids[0]
        tokenizer_adds_bos = first_id != bare_ids[0]
        self.bos_id: int | None = None
        if tokenizer_adds_bos:
            self.bos_id = first_id
        elif (launch.source / "config.json").is_file():
            self.bos_id = read_configs(launch.source)[0].get("bos_token_id")
        self.bos_text: str = "" if self.bos_id is None else tokenizer.id_to_token(self.bos_id) or ""
        count = count_prompt_tokens(PROBE_TEXT)
        # 1 is a BOS token, and more is a template.
        self.added_tokens = int(tokenizer_adds_bos) if count is None else count - len(bare_ids)

    def can_render(self, request: Request) -> bool:
        """False if the server adds a BOS token and the request has none."""
        return self.added_tokens < 1 or request.tokens[0] == self.bos_id

    def render(self, request: Request) -> str:
        """The text, with the request's BOS token spelled out unless the server adds it."""
        if request.tokens[0] != self.bos_id:
            return request.text
        body = request.text.removeprefix(self.bos_text)
        return body if self.added_tokens > 0 else self.bos_text + body
