"""What passes between the load client and its processes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class EncodedCall(NamedTuple):
    """A POST request, ready to send."""

    path: str
    body: bytes
    max_response_bytes: int


@dataclass(frozen=True)
class LoadShare:
    """One process's part of a run: `user_count` users, or the requests in `due_times_s`."""

    calls: list[EncodedCall]
    timeout_s: float
    max_seconds: float
    counter_file: Path  # its size is the index of the closed loop's next request
    user_count: int = 0
    due_times_s: dict[int, float] = field(default_factory=dict)  # by index, earliest first


@dataclass(slots=True)
class Transcript:
    """One response as it arrived, unparsed. Times are seconds since the run began."""

    index: int
    due_s: float
    sent_s: float
    end_s: float = 0.0
    status: int | None = None
    blocks: list[bytes] = field(default_factory=list)
    block_times_s: list[float] = field(default_factory=list)
    error: str | None = None  # of the connection, as opposed to one in the response


@dataclass
class ShareResult:
    """What one process saw."""

    transcripts: list[Transcript] = field(default_factory=list)
    lags_s: list[float] = field(default_factory=list)
    cpu_s: float = 0.0
    was_stopped: bool = False
    client_error: str | None = None  # a limit of this machine, and no fault of the server's
