"""A server as a cell's target, and the requests and replies that pass between us and it."""

from dataclasses import dataclass, field
from typing import Any

from gensweep.core.tokens import Tokens
from gensweep.servers.messages import Request

__all__ = ["Endpoint", "LaunchedServer", "LoadRun", "Reply", "Request"]


@dataclass(frozen=True)
class LaunchedServer:
    """A server that gensweep starts and stops."""

    launcher: str  # a name in `servers.LAUNCHERS`
    program: str  # the absolute path of its executable, or of its Python
    version: str
    precision: str  # as the config names it; the artifact's setup has the exporter's name
    options: dict[str, Any] = field(default_factory=dict)
    command: str | None = None  # for `engine: server`; has {model} and {port}
    api: str | None = None  # "completions" or "chat"; None is the launcher's choice
    served_model: str | None = None


@dataclass(frozen=True)
class Endpoint:
    """A server that is already running. Its key is read from the environment, and never stored."""

    url: str  # ends in /v1, and holds no credentials
    served_model: str | None = None  # None is the only one that it lists
    api_key_env: str | None = None
    api: str | None = None

    @property
    def launcher(self) -> str:
        """The launcher whose declarations describe any OpenAI-compatible server."""
        return "server"


@dataclass(frozen=True)
class Reply:
    """What became of one request. Times are seconds since its run began."""

    index: int  # in the run's list of requests
    due_s: float  # in a closed loop, when its user's previous reply ended
    sent_s: float
    end_s: float
    chunk_times_s: list[float]  # of chunks with content, reasoning, a tool call or token ids
    text: str  # reasoning included, as the model wrote it
    token_ids: Tokens | None = None  # where the server gives them all; end-of-sequence included
    prompt_tokens: int | None = None  # these three are from `usage`
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None  # names the cause; None is success
    chunk_texts: list[str] = field(default_factory=list)  # `text`, in the parts that were sent


@dataclass(frozen=True)
class LoadRun:
    """The replies to a list of requests, by index. Requests that were never due have none."""

    replies: list[Reply]
    client_lag_s: float  # the 95th percentile of how late the client's event loops ran
    client_cpu_s: float  # of all its processes, while requests were in flight
    was_stopped: bool = False  # the client was suspended, as by Ctrl-Z, so its times are wrong
