"""Real servers on a tiny model, against plain transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from conformance_exports import export_model
from conformance_models import CONFLICTING_SETTINGS
from gensweep.core.errors import Unsupported, UserError
from gensweep.core.model_files import read_configs
from gensweep.engines.base import Decoding, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.servers import LAUNCHERS
from gensweep.specs.servers import LaunchedServer, Request
from requirements import skip_outside_ci
from server_fixtures import build_servable_model, create_server
from tiny_models import EOS

pytestmark = pytest.mark.slow

TEXTS = ["A block is", "Names refer to objects", "the scope", "If a name is bound in a", "An error"]
OPTIONS = {
    "llama-server": {"parallel": 3},
    "ollama": {"parallel": 2, "flash_attention": False},
    "transformers-serve": {},
}
CONTEXT_TOKENS = 250
GREEDY = Decoding(12)


class Reference:
    def __init__(self, directory):
        self.source = directory / "source"
        self.model, self.tokenizer = build_servable_model(self.source)
        config, generation = read_configs(self.source)
        self.setup = Setup(parse_model_info(config, generation), "fp32")
        generation.pop("_from_model_config", None)
        (self.source / "generation_config.json").write_text(
            json.dumps(generation | CONFLICTING_SETTINGS)
        )

    def make_request(self, text, decoding=GREEDY, chat=False):
        """A plain prompt has a BOS token only among its ids, and a chat prompt in its text too."""
        messages = [{"role": "user", "content": text}] if chat else None
        if chat:
            text = self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        tokens = self.tokenizer(text, add_special_tokens=not chat).input_ids
        return Request(tokens, text, messages, decoding)

    def generate(self, request):
        decoding = request.decoding
        return self.model.generate(
            torch.tensor([request.tokens]),
            max_new_tokens=decoding.max_new_tokens,
            min_new_tokens=decoding.max_new_tokens * decoding.force_length,
            repetition_penalty=decoding.repetition_penalty,
        )[0, len(request.tokens) :].tolist()

    def check_replies(self, server, requests):
        """Return the replies, once they have proved to be transformers' greedy output."""
        replies = server.run_load(requests, 60, concurrency=3).replies
        for request, reply in zip(requests, replies, strict=True):
            expected = self.generate(request)
            assert (reply.error, reply.prompt_tokens) == (None, len(request.tokens))
            assert reply.text == self.tokenizer.decode(expected, skip_special_tokens=True)
            assert reply.completion_tokens == len(expected)
            if len(expected) < request.decoding.max_new_tokens:
                assert reply.finish_reason == "stop"
            elif expected[-1] != EOS:
                assert reply.finish_reason == "length"
            if server.server.launcher == "llama-server":
                assert reply.token_ids == expected
        return replies


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(tmp_path_factory.mktemp("servers"))


@pytest.fixture(scope="module")
def gguf_entry(reference, tmp_path_factory):
    entry = tmp_path_factory.mktemp("gguf")
    (entry / "artifact").mkdir()
    export_model("llamacpp", reference.source, entry / "artifact", reference.setup)
    return entry


def describe_server(name, options):
    try:
        return LaunchedServer(name, *LAUNCHERS[name].find_program(None), "fp32", options)
    except UserError as error:
        skip_outside_ci(str(error))


@pytest.fixture(scope="module", params=OPTIONS)
def server(request, reference, tmp_path_factory):
    launched = describe_server(request.param, OPTIONS[request.param])
    if LAUNCHERS[request.param].export_engine == "llamacpp":
        entry = request.getfixturevalue("gguf_entry")
    else:  # an export has weights and configs, and no tokenizer
        entry = tmp_path_factory.mktemp("torch")
        reference.model.save_pretrained(entry / "artifact")
        shutil.copy(reference.source / "generation_config.json", entry / "artifact")
    arguments = launched, entry, reference.source, reference.setup, CONTEXT_TOKENS
    mtimes = {file: file.stat().st_mtime_ns for file in (entry / "artifact").iterdir()}
    with create_server(*arguments) as server:
        server.start()
        assert {file: file.stat().st_mtime_ns for file in mtimes} == mtimes  # keys depend on them
        yield server


def test_greedy_output_is_that_of_transformers(server, reference):
    requests = [reference.make_request(text, chat=chat) for text in TEXTS for chat in (False, True)]
    replies = reference.check_replies(server, requests)
    assert {reply.finish_reason for reply in replies} == {"stop", "length"}


def test_the_longest_request_is_not_truncated(server, reference):
    request = reference.make_request(" the" * (CONTEXT_TOKENS - 3), Decoding(2))
    assert len(request.tokens) + 2 == CONTEXT_TOKENS
    reference.check_replies(server, [request] * 3)


def test_a_forced_length_never_chooses_the_end(server, reference):
    forced, launcher = replace(GREEDY, force_length=True), LAUNCHERS[server.server.launcher]
    if not launcher.can_force_length:
        assert "force" in launcher.refuses(reference.setup, forced, has_messages=True)
        return
    requests = [reference.make_request(t, forced, chat) for t in TEXTS for chat in (False, True)]
    reference.check_replies(server, requests)


def test_a_repetition_penalty_covers_the_prompt(server, reference):
    requests = [reference.make_request(text * 3) for text in TEXTS]
    penalized = [replace(r, decoding=replace(GREEDY, repetition_penalty=2.0)) for r in requests]
    assert list(map(reference.generate, requests)) != list(map(reference.generate, penalized))
    reference.check_replies(server, penalized)


def test_sampling_follows_the_request_and_not_the_defaults(server, reference):
    def sample_texts(count, **settings):
        decodings = [Decoding(1, temperature=100.0, seed=n, **settings) for n in range(count)]
        requests = [reference.make_request(TEXTS[0], decoding) for decoding in decodings]
        return [reply.text for reply in server.run_load(requests, 60, concurrency=1).replies]

    texts = sample_texts(120)
    assert len(set(texts)) > 50  # the servers' default top_k is 40 or 50
    assert sample_texts(5) == texts[:5]
    assert len(set(sample_texts(20, top_k=2))) == 2


def test_a_stop_string_ends_the_reply(server, reference):
    request = max(map(reference.make_request, TEXTS), key=lambda r: len(reference.generate(r)))
    tokens = reference.generate(request)
    stop, text = reference.tokenizer.decode(tokens[4:6]), reference.tokenizer.decode(tokens)
    [reply] = server.run_load([replace(request, stop=(stop,))], 60).replies
    assert (reply.error, reply.finish_reason) == (None, "stop")
    assert reply.text.partition(stop)[0] == text.partition(stop)[0]
    assert reply.completion_tokens <= 6


def test_declared_features_work(server, reference):
    launcher = LAUNCHERS[server.server.launcher]
    request = reference.make_request(TEXTS[1] * 4, Decoding(24))
    if launcher.has_json_schema:
        [reply] = server.run_load([replace(request, json_schema={"enum": [17]})], 60).replies
        assert json.loads(reply.text) == 17
    if launcher.can_disable_cache:
        requests = [request, request, replace(request, disable_cache=True)]
        _, warm, cold = server.run_load(requests, 60, concurrency=1).replies
        assert (warm.cached_tokens, cold.cached_tokens) == (len(request.tokens) - 1, 0)
    server.reset_peak()
    assert server.read_peak_mb() > 10
    assert server.settings.get("context_tokens", CONTEXT_TOKENS) >= CONTEXT_TOKENS
    assert server.versions[server.server.launcher][0].isdigit()


def test_llama_server_also_works_as_the_users_own_command(reference, gguf_entry):
    program = describe_server("llama-server", {}).program
    command = f"'{program}' -m {{model}}/model.gguf --port {{port}} -t 1 -fa off -ctk f32 -ctv f32"
    with create_server(command, gguf_entry, reference.source, reference.setup) as server:
        server.start()
        reference.check_replies(server, list(map(reference.make_request, TEXTS)))


def test_a_gguf_file_without_a_tokenizer_is_refused(reference, tmp_path):
    (tmp_path / "artifact").mkdir()
    ignored = shutil.ignore_patterns("tokenizer*")
    source = shutil.copytree(reference.source, tmp_path / "source", ignore=ignored)
    export_model("llamacpp", source, tmp_path / "artifact", reference.setup)
    with pytest.raises(Unsupported, match="cannot convert this model's tokenizer"):
        create_server(describe_server("llama-server", {}), tmp_path).start()
