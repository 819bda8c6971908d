"""examples/self_speculative.yaml on a tiny GPTBigCode."""

import pytest

import engine_environments
from gensweep.core.model_files import read_configs
from gensweep.engines.base import Setup
from gensweep.engines.model_info import parse_model_info
from job_examples import (
    Example,
    find_cell,
    generate_completions,
    generate_continuation,
    list_texts,
    load,
    run_snippet,
)

pytestmark = pytest.mark.slow

IDS = [1, 50, 60, 70, 80]


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("gpt_bigcode", tie_word_embeddings=False)


@pytest.fixture(scope="module")
def example(tmp_path_factory, model):
    example = Example(tmp_path_factory.mktemp("self_speculative"), "self_speculative")
    config = example.config
    # One name for each variant, so that each is an answer with a snippet, whichever is faster.
    config["models"] = dict.fromkeys(config["variants"], model)
    for name, variant in config["variants"].items():
        variant["models"] = name
    config["quality"] = False
    return example


@pytest.fixture(scope="module")
def cells(example):
    return example.run_and_load()


def test_the_text_is_the_models_own(example, cells, model):
    prompts = example.config["datasets"]["code"]["prompts"]
    expected = generate_completions(*load(model), prompts, max_new_tokens=128)
    plain, drafted = find_cell(cells, variant="plain"), find_cell(cells, variant="drafted")
    assert list_texts(plain) == list_texts(drafted) == expected
    assert plain["output_tokens"] == drafted["output_tokens"] > 32
    assert 0 < drafted["ttft_ms"] < drafted["latency_ms"]


def test_the_draft_is_an_int4_copy_on_an_engine_that_takes_the_architecture(cells):
    drafted = find_cell(cells, variant="drafted")
    assert drafted["speculate"] == "self"
    assert "draft: openvino, int4" in drafted["scheme"]
    assert 1 <= drafted["tokens_per_step"] <= 9


def test_the_draft_guesses_many_of_the_models_tokens(example, cells, model):
    """Asked directly, since how much the loop drafts depends on this machine's step times."""
    from gensweep.engines.openvino.engine import ENGINE

    engine_environments.make_importable("openvino")
    (artifact,) = example.cache.glob("export_artifact/*openvino-int4*/artifact")
    draft = ENGINE()
    draft.load(artifact, Setup(parse_model_info(*read_configs(model)), "int4", role="draft"))
    tokens = generate_continuation(load(model)[0], IDS, max_new_tokens=64)
    guesses = [logits.argmax() for logits in draft.forced_logits(IDS, tokens)]
    assert (
        sum(guess == token for guess, token in zip(guesses, tokens, strict=True)) > len(tokens) / 3
    )


@pytest.mark.parametrize("name", ["plain", "drafted"])
def test_the_answers_snippet_runs(example, cells, model, name):
    snippet = find_cell(example.read_document()["answers"], model=name)["snippet"]
    assert ("load_speculative" in snippet) == (name == "drafted")
    assert run_snippet(snippet, IDS) == generate_continuation(
        load(model)[0], IDS, max_new_tokens=32
    )
