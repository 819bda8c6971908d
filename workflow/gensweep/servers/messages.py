"""What a launcher translates: our requests into HTTP calls, and stream events into chunks."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding

Json = dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One prompt in each form that a server may take. All forms mean the same input."""

    tokens: Tokens
    text: str  # with the chat template applied, if there is one
    messages: list[dict[str, Any]] | None  # None without a chat template
    decoding: Decoding
    tools: list[dict[str, Any]] | None = None
    stop: tuple[str, ...] = ()
    json_schema: dict[str, Any] | None = None
    disable_cache: bool = False  # only where the launcher has `can_disable_cache`
    chat_template_kwargs: dict[str, Any] | None = None  # for servers that apply the template


class Call(NamedTuple):
    """A POST request."""

    path: str  # relative to the server's base URL
    body: Json


class Chunk(NamedTuple):
    """One event of a stream. None means that the event does not say."""

    text: str = ""
    token_ids: Tokens | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class HttpError(Exception):
    """A request outside a timed run failed. `status` is None if no response came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
