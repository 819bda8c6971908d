"""Turning a response's raw bytes into a reply, after the timed run."""

import json
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from gensweep.core.tokens import Tokens
from gensweep.runtime.http_target import HttpTarget
from gensweep.runtime.load_messages import Transcript
from gensweep.servers.messages import Chunk, Json
from gensweep.specs.servers import Reply

SUMMARY_FIELDS = {
    "finish_reason": str,
    "prompt_tokens": int,
    "completion_tokens": int,
    "cached_tokens": int,
}
FAILED_FINISH_REASONS = ("error", "abort", "content_filter")


def _iterate_payloads(transcript: Transcript) -> Iterator[tuple[float, str]]:
    """The JSON text of each server-sent event or JSON line, with the time of its last byte."""
    pending = b""
    blocks = [*transcript.blocks, b"\n"]  # the last line may lack its newline
    times_s = transcript.block_times_s + transcript.block_times_s[-1:]
    for time_s, block in zip(times_s, blocks, strict=False):
        *lines, pending = (pending + block).split(b"\n")
        for line in filter(None, lines):
            text = line.decode(errors="replace")
            name, _, value = text.partition(":")
            if name == "data" and value.strip() not in ("", "[DONE]"):
                yield time_s, value
            elif name == "error":
                yield time_s, json.dumps({"error": value})
            elif text.startswith("{"):
                yield time_s, text


def parse_transcript(
    transcript: Transcript, parse_event: Callable[[Json], Chunk], target: HttpTarget
) -> Reply:
    """A reply succeeds only with a finish reason, and no error of any kind."""
    texts: list[str] = []
    chunk_times_s: list[float] = []
    token_ids: Tokens = []
    summary: dict[str, Any] = {}
    error = transcript.error
    if transcript.status not in (None, HTTPStatus.OK):
        error = target.describe_status(transcript.status or 0, b"".join(transcript.blocks))
    for time_s, payload in _iterate_payloads(transcript) if transcript.status == 200 else ():
        try:
            event = json.loads(payload)
            if event.get("error") or event.get("object") == "error":
                error = f"error event: {target.summarize_error(event)}"
                break
            chunk = parse_event(event)
            _check_types(chunk)
        except (ValueError, LookupError, TypeError, AttributeError):
            error = error or f"broken stream: invalid event {target.summarize_error(payload)}"
            break
        if chunk.text or chunk.token_ids:
            texts.append(chunk.text)
            token_ids += chunk.token_ids or ()
            chunk_times_s.append(time_s)
        for name in SUMMARY_FIELDS:
            if (value := getattr(chunk, name)) not in (None, ""):
                summary[name] = target.redact_key(value) if isinstance(value, str) else value
    # llama-server omits the id of a token that ends inside a character.
    has_all_ids = token_ids and summary.get("completion_tokens") in (None, len(token_ids))
    text = target.redact_key("".join(texts))
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # joins split pairs
    return Reply(
        transcript.index,
        transcript.due_s,
        transcript.sent_s,
        transcript.end_s,
        chunk_times_s,
        text,
        token_ids if has_all_ids else None,
        error=error or _describe_bad_finish(summary.get("finish_reason")),
        chunk_texts=texts if "".join(texts) == text else [text],
        **summary,
    )


def _check_types(chunk: Chunk) -> None:
    is_valid = isinstance(chunk.text, str) and all(
        type(token) is int for token in chunk.token_ids or ()
    )
    for name, kind in SUMMARY_FIELDS.items():
        is_valid &= (value := getattr(chunk, name)) is None or type(value) is kind
    if not is_valid:
        raise TypeError


def _describe_bad_finish(finish_reason: str | None) -> str | None:
    if finish_reason is None:
        return "broken stream: it ended without a finish reason"
    if finish_reason in FAILED_FINISH_REASONS:
        return f"the server ended the reply with finish reason {finish_reason!r}"
    return None
