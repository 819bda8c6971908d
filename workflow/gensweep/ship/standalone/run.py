"""Generate text with the model in this directory. README.md describes it.

    python run.py "some text"

    from run import generate
    replies = generate(["some text", "more text"])

`generate` keeps the model in a child process, so that it runs with the measured thread settings
whatever the calling program has imported.
"""

import atexit
import importlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

DIRECTORY = Path(__file__).resolve().parent


class Reply(str):
    """A reply's text. `token_ids` include the end-of-sequence id or stop string that ended it."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float] | None  # one per token, if the workload had `logprobs: true`


class _Client:
    """The child process that holds the model. It ends with its standard input."""

    def __init__(self) -> None:
        replies_fd, child_fd = os.pipe()
        command = [sys.executable, str(DIRECTORY / "run.py"), "--replies-fd", str(child_fd)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[child_fd], text=True, start_new_session=True
        )
        os.close(child_fd)
        self.replies = os.fdopen(replies_fd)

    def send_request(self, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        with suppress(BrokenPipeError):  # its reply says why it has ended
            print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
        reply: dict[str, Any] = json.loads(self.replies.readline() or "{}")
        if "result" not in reply and "invalid" not in reply:
            raise RuntimeError(reply.get("error", "the model's process ended; see its output"))
        return reply

    def close(self, timeout_s: float) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout_s)
        self.process.kill()
        self.process.wait()
        self.replies.close()


_client: _Client | None = None
_adapter: str | None = None  # that of the latest `refresh`, which a new process must apply too
_lock = threading.RLock()


def _restore_adapter(client: _Client) -> None:
    if reason := client.send_request("refresh", {"adapter": _adapter}).get("invalid"):
        raise RuntimeError(f"the latest adapter no longer loads; call refresh again: {reason}")


def _call(method: str, **arguments: Any) -> Any:
    global _client
    with _lock:
        is_stale = not _client and _adapter
        _client = _client or _Client()
        try:
            if is_stale and method != "refresh":
                _restore_adapter(_client)
            reply = _client.send_request(method, arguments)
        except BaseException:  # after an interrupt, its next reply would be to this request
            close(timeout_s=1)
            raise
        if is_stale and method == "refresh" and "invalid" in reply:  # it has the shipped weights
            close()
    if "invalid" in reply:
        raise ValueError(reply["invalid"])
    return reply["result"]


def generate(
    prompts: Iterable[Any], *, max_new_tokens: int | None = None, seed: int | None = None
) -> list[Reply]:
    """The reply to each prompt: a text, a list of chat messages, or a dict of the dataset's fields.

    The first call loads the model. Without `seed`, each call draws new samples.
    """
    if isinstance(prompts, str | dict):
        raise TypeError("prompts must be a list of prompts; write generate([prompt])")
    completions = _call("generate", inputs=list(prompts), max_new_tokens=max_new_tokens, seed=seed)
    replies = [Reply(completion["text"]) for completion in completions]
    for reply, completion in zip(replies, completions, strict=True):
        reply.prompt_ids, reply.token_ids = completion["prompt_tokens"], completion["tokens"]
        reply.logprobs = completion["logprobs"]
    return replies


def refresh(adapter_path: str | os.PathLike[str]) -> None:
    """Generate with the peft adapter in `adapter_path` from now on, in place of the last one.

    An invalid adapter raises ValueError, and leaves the weights as they were.
    """
    global _adapter
    adapter = str(Path(adapter_path).expanduser().absolute())
    with _lock:
        _call("refresh", adapter=adapter)
        _adapter = adapter


@atexit.register
def close(timeout_s: float = 10) -> None:
    """Free the model's memory. The next `generate` loads it again, with the latest adapter."""
    global _client
    client, _client = _client, None
    if client:
        client.close(timeout_s)


def _run_command() -> int:
    sys.path.insert(0, str(DIRECTORY / "lib"))  # ahead of any installed gensweep
    try:
        command = importlib.import_module("gensweep.ship.standalone.command")
        return int(command.main(DIRECTORY))
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}. Install {DIRECTORY / 'requirements.txt'}; see README.md.")


if __name__ == "__main__":
    sys.exit(_run_command())
