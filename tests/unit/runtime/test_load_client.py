"""The load client against the stub server. Times are checked only against lower bounds."""

import os
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from gensweep.core.errors import EngineFailure, Unsupported
from gensweep.runtime import load_client
from gensweep.specs.servers import Endpoint
from server_fixtures import create_server, make_requests, read_stub_stats, run_stub

pytestmark = pytest.mark.slow

KEY = "sk-secret/0123456789"


@pytest.fixture
def connect(tmp_path):
    @contextmanager
    def connect_stub(flags="", source=None, **fields):
        with (
            run_stub(flags) as url,
            create_server(Endpoint(url, **fields), tmp_path, source) as server,
        ):
            server.start()
            yield server

    return connect_stub


def count_most_in_flight(replies):
    return max(sum(r.sent_s <= one.sent_s < r.end_s for r in replies) for one in replies)


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_a_closed_loop_records_each_request(connect, api):
    with connect("--ttft-ms 40 --tpot-ms 10 --prefix-cache", api=api) as server:
        run = server.run_load(make_requests(9), 30, concurrency=3)
        stats = read_stub_stats(server.server.url)
    assert (server.api, server.process, server.read_peak_mb()) == (api, None, None)
    assert (stats["requests"], count_most_in_flight(run.replies)) == (9, 3)
    assert [reply.index for reply in run.replies] == list(range(9))
    for reply in run.replies:
        assert (reply.error, reply.text, reply.finish_reason) == (None, " the" * 4, "length")
        assert (reply.prompt_tokens, reply.completion_tokens, len(reply.token_ids)) == (4, 4, 4)
        assert len(reply.chunk_times_s) == 4  # neither the comment nor the role chunk
        assert reply.chunk_times_s[0] - reply.sent_s > 0.038
        assert reply.end_s >= reply.chunk_times_s[-1] > reply.sent_s + 0.068
    assert sorted(reply.cached_tokens for reply in run.replies) == [0] + [2] * 8
    assert {r.due_s for r in run.replies[3:]} <= {r.end_s for r in run.replies}
    assert run.client_cpu_s > 0 and not run.was_stopped


def test_an_open_loop_sends_when_due_and_not_when_a_reply_ends(connect):
    due_times_s = [0.02, 0.0, 0.04, 0.06, 60.0]
    with connect("--slots 1 --ttft-ms 200") as server:
        run = server.run_load(make_requests(5), 30, due_times_s=due_times_s, max_seconds=1)
    assert [reply.due_s for reply in run.replies] == due_times_s[:4]
    assert all(reply.sent_s >= reply.due_s and not reply.error for reply in run.replies)
    assert count_most_in_flight(run.replies) > 1
    assert max(reply.end_s for reply in run.replies) > 0.79  # they queued for the one slot


def test_several_processes_share_one_list_of_requests(connect, monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda: 4)
    monkeypatch.setattr(load_client, "TOKENS_PER_S_PER_PROCESS", 1)
    with connect("--ttft-ms 500") as server:
        run = server.run_load(make_requests(400), 60, concurrency=260)
        assert len(server._client.processes) > 1
        assert read_stub_stats(server.server.url)["requests"] == 400
        assert count_most_in_flight(run.replies) <= 260
        assert count_most_in_flight(run.replies) > 200  # aiohttp's default limit is 100
        assert [(reply.index, reply.error) for reply in run.replies] == [
            (index, None) for index in range(400)
        ]
        limited = server.run_load(make_requests(50), 30, concurrency=2, max_seconds=0.1)
        assert [(reply.index, reply.error) for reply in limited.replies] == [(0, None), (1, None)]
        timed = server.run_load(make_requests(3), 30, due_times_s=[0, 0.01, 0.02])
        assert [reply.due_s for reply in timed.replies] == [0, 0.01, 0.02]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("429", "HTTP 429 Too Many Requests: the stub refuses"),
        ("503", "HTTP 503"),
        ("307", "redirects are not followed"),
        ("drop", "connection failed"),
        ("hang", "timeout: no complete reply in 1 s"),
        ("broken", "broken stream"),
        ("unfinished", "without a finish reason"),
        ("error-event", "error event: failed (authorization: Bearer [API key])"),
        ("endless", "endless stream"),
    ],
)
def test_a_fault_costs_one_request_and_is_not_retried(connect, monkeypatch, fault, cause):
    monkeypatch.setenv("STUB_KEY", f"{KEY}\n")
    flags = f"--api-key {KEY} --tpot-ms 0 --fault {fault} --fault-after 1 --fault-share 0.5"
    with connect(flags, api_key_env="STUB_KEY") as server:
        run = server.run_load(make_requests(4), 1 if fault == "hang" else 30, concurrency=1)
        assert read_stub_stats(server.server.url)["requests"] == 4
    assert [reply.error is None for reply in run.replies] == [True, True, False, True]
    assert cause in run.replies[2].error
    assert KEY not in repr([run, vars(server)])


def test_a_refused_key_fails_without_being_shown(connect, monkeypatch):
    monkeypatch.setenv("STUB_KEY", KEY)
    refusal = r"^HTTP 401 Unauthorized: http://127.0.0.1:\d+/v1 refuses the API key in \$STUB_KEY$"
    with (
        pytest.raises(EngineFailure, match=refusal),
        connect("--api-key x", api_key_env="STUB_KEY"),
    ):
        pass
    with connect("--fault 401", api_key_env="STUB_KEY") as server:
        with pytest.raises(EngineFailure, match=refusal):
            server.run_load(make_requests(20), 30, concurrency=1)
        assert read_stub_stats(server.server.url)["requests"] == 1
    with pytest.raises(EngineFailure, match="is not set"), connect(api_key_env="ABSENT_STUB_KEY"):
        pass


def test_an_endpoint_that_dies_fails_the_run(connect):
    with connect("--fault die") as server, pytest.raises(EngineFailure, match="no longer answers"):
        server.run_load(make_requests(3), 30, concurrency=1)


def test_loopback_requests_use_no_proxy(connect, monkeypatch):
    with run_stub() as proxy_url:
        monkeypatch.setenv("http_proxy", proxy_url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        with connect() as server:
            assert server.run_load(make_requests(1), 30).replies[0].error is None


def test_a_pooled_connection_that_the_server_closed_is_no_failure(connect):
    with connect("--close-connections") as server:
        run = server.run_load(make_requests(4), 30, concurrency=1)
        assert read_stub_stats(server.server.url)["requests"] == 4
    assert [reply.error for reply in run.replies] == [None] * 4


def test_a_suspended_client_reports_it(connect):
    with connect("--ttft-ms 1000") as server:
        server._client.start_processes(1)
        [process] = server._client.processes.values()
        for delay_s, number in ((0.4, signal.SIGSTOP), (0.8, signal.SIGCONT)):
            threading.Timer(delay_s, os.kill, (process.pid, number)).start()
        run = server.run_load(make_requests(1), 30)
    assert run.was_stopped and run.client_lag_s > 0.1


def test_the_model_is_checked_against_the_list(connect):
    with pytest.raises(EngineFailure, match="set served_model"), connect("--model a --model b"):
        pass
    with pytest.raises(EngineFailure, match="Did you mean 'stub'"), connect(served_model="stubb"):
        pass


def test_every_sampling_field_is_sent(connect):
    [request] = make_requests(1, force_length=True, temperature=0.5, seed=3)
    with connect() as server:
        server.run_load([replace(request, stop=("\n",), json_schema={"type": "object"})], 30)
        body = read_stub_stats(server.server.url)["last_body"]
    expected = {"temperature": 0.5, "top_k": -1, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    expected |= {"seed": 3, "ignore_eos": True, "stop": ["\n"], "prompt": request.tokens}
    assert expected.items() <= body.items()
    assert body["response_format"]["json_schema"]["schema"] == {"type": "object"}


def test_a_text_prompt_keeps_exactly_one_bos(connect, tmp_path):
    import tiny_models

    tokenizer = tiny_models.build_tokenizer(chat=True)
    tokenizer.save_pretrained(tmp_path)
    tokens = tokenizer("A block is text").input_ids
    requests = [
        replace(make_requests(1)[0], tokens=tokens, text=text)
        for text in ("A block is text", "<s>A block is text")
    ]
    with connect(f"--strict --no-token-ids --tokenizer {tmp_path}") as server:
        replies = server.run_load(requests, 30).replies
    assert (server.api, server.settings["prompts"]) == ("completions", "text")
    assert [(r.error, r.prompt_tokens, r.token_ids) for r in replies] == [
        (None, len(tokens), None)
    ] * 2

    templating = "--no-token-ids --template-completions"
    with connect(templating) as server:
        assert server.api == "chat"
        with pytest.raises(Unsupported, match="chat template"):
            server.run_load([replace(requests[0], messages=None)], 30)
    with pytest.raises(EngineFailure, match="api: chat"), connect(templating, api="completions"):
        pass
