"""The protocol's traps, on recorded bytes."""

import json

import pytest

from gensweep.runtime.http_target import HttpTarget
from gensweep.runtime.load_messages import Transcript
from gensweep.runtime.stream_parser import parse_transcript
from gensweep.servers.base import Launch
from gensweep.servers.generic import GenericServer

LAUNCHER = GenericServer(Launch(None, None, None, None, 1))
FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


def encode_events(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(e, ensure_ascii=False).encode() for e in events)


def make_delta(**delta):
    return {"choices": [{"delta": delta}]}


def parse_blocks(*blocks, status=200, api_key=None):
    """Block N arrives at N seconds."""
    transcript = Transcript(0, 0, 0, 99, status, list(blocks), list(range(len(blocks))))
    return parse_transcript(transcript, LAUNCHER.parse_event, HttpTarget("", api_key))


def test_reasoning_and_tool_calls_count_as_output_but_roles_and_comments_do_not():
    reply = parse_blocks(
        b": ping\r\n\r\n" + encode_events(make_delta(role="assistant", content=None)),
        encode_events(make_delta(reasoning_content="a"), make_delta(reasoning="b")),
        encode_events(make_delta(tool_calls=[{"function": {"name": "c", "arguments": "{}"}}])),
        encode_events(FINISH | {"usage": {"prompt_tokens": 2, "completion_tokens": 9}}).strip(),
    )
    assert (reply.error, reply.text, reply.chunk_times_s) == (None, "abc{}", [1, 1, 2])
    assert (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) == (2, 9, None)


def test_an_event_split_at_any_byte_is_timed_by_its_last_block():
    content = encode_events(make_delta(content="é\u2028😀"))
    for offset in range(1, len(content) - 1):
        reply = parse_blocks(content[:offset], content[offset:], encode_events(FINISH))
        assert (reply.error, reply.text, reply.chunk_times_s) == (None, "é\u2028😀", [1])


def test_incomplete_token_ids_are_withheld():
    token = {"choices": [{"text": "é", "token_ids": [4]}]}
    for count, expected in ((1, [4]), (2, None)):
        usage = {"choices": [], "usage": {"completion_tokens": count}}
        assert parse_blocks(encode_events(token, FINISH, usage)).token_ids == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "without a finish reason"),
        (b"data: [DONE]\n\n", "without a finish reason"),
        (b"<html>\n", "without a finish reason"),
        (b'data: {"choices": [{"te', "invalid event"),
        (encode_events([1], FINISH), "invalid event"),
        (encode_events({"choices": [{"text": 1}]}, FINISH), "invalid event"),
        (encode_events(FINISH, {"usage": {"completion_tokens": "4"}}), "invalid event"),
        (encode_events(FINISH, {"error": {"message": "no memory"}}), "error event: no memory"),
        (b"error: overloaded\n\n", "error event: overloaded"),
        (encode_events({"choices": [{"finish_reason": "abort"}]}), "finish reason 'abort'"),
    ],
)
def test_success_needs_a_finish_reason_and_no_error(content, cause):
    assert cause in parse_blocks(content).error


def test_an_echoed_key_is_removed_before_a_message_is_shortened():
    key = 'sk-a/b"0123456789'
    for padding in range(280, 300):
        message = json.dumps({"error": "x" * padding + key}).replace("/", r"\/").encode()
        assert "sk-" not in parse_blocks(message, status=500, api_key=key).error
        assert "sk-" not in parse_blocks(message[:-1], api_key=key).error
    halves = encode_events(make_delta(content=key[:9]), make_delta(content=key[9:]), FINISH)
    assert parse_blocks(halves, api_key=key).text == "[API key]"
