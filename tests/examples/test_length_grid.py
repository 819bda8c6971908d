"""examples/length_grid.yaml on a tiny Gemma 2 with a smaller one as its draft."""

import json
import shutil
from itertools import product

import pytest

from gensweep.core.passages import iterate_passages
from gensweep.data.encoding import make_grid_prompts
from job_examples import (
    Example,
    build_early_stopping_model,
    filter_cells,
    find_cell,
    generate_continuation,
    list_texts,
    load,
)

pytestmark = pytest.mark.slow

# The tiny model's sliding window is 128 positions, and its context 256.
PROMPT_TOKENS, NEW_TOKENS, TOO_LONG = (16, 140), (4, 12), 253


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    # Half of all tokens end the sequence, so only forcing reaches the lengths.
    return build_early_stopping_model(tmp_path_factory.mktemp("target"), "gemma2", 256)


@pytest.fixture(scope="module")
def example(tmp_path_factory, tiny_model, target):
    example = Example(tmp_path_factory.mktemp("length_grid"), "length_grid")
    draft = tiny_model("gemma2", num_hidden_layers=1)
    example.config["models"]["target"] = target
    variants = example.config["variants"]
    variants["drafted"]["speculate"] |= {"draft": draft, "engine": "torch"}
    variants["assisted"]["speculate"]["draft"] = draft
    variants["larger_vocabulary"] = {
        "engine": "torch",
        "speculate": {"draft": tiny_model("gemma2", vocab_size=4096)},
    }
    example.config["workloads"]["grid"] = {
        "prompt_tokens": [*PROMPT_TOKENS, TOO_LONG],
        "new_tokens": NEW_TOKENS,
    }
    example.config["quality"] = False
    return example


@pytest.fixture(scope="module")
def cells(example):
    return example.run_and_load()


def find_grid_cell(cells, variant, prompt_tokens, new_tokens):
    label = f"grid prompt_tokens={prompt_tokens} new_tokens={new_tokens}"
    return find_cell(cells, variant=variant, workload_label=label)


@pytest.mark.parametrize("variant", ["plain", "drafted", "assisted"])
def test_each_point_has_its_exact_lengths_and_the_targets_own_text(cells, target, variant):
    model, tokenizer = load(target)
    for prompt_tokens, new_tokens in product(PROMPT_TOKENS, NEW_TOKENS):
        cell = find_grid_cell(cells, variant, prompt_tokens, new_tokens)
        (prompt,) = make_grid_prompts(tokenizer, iterate_passages(), prompt_tokens, 1)
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        assert list_texts(cell) == [
            tokenizer.decode(generate_continuation(model, prompt.tokens, **lengths))
        ]
        assert (cell["prompt_tokens"], cell["output_tokens"]) == (prompt_tokens, new_tokens)
    assert len(generate_continuation(model, prompt.tokens, max_new_tokens=new_tokens)) < new_tokens


def test_only_drafted_cells_report_their_steps(cells):
    assert find_grid_cell(cells, "plain", 16, 12)["tokens_per_step"] is None
    drafted = find_grid_cell(cells, "drafted", 16, 12)
    assert 1 <= drafted["tokens_per_step"] < 1.5  # an unrelated draft is seldom right
    assert find_grid_cell(cells, "assisted", 16, 12)["speculate"].startswith("assisted draft")


def test_a_point_past_the_context_is_unsupported_and_never_timed(example, cells):
    timed = {row["cell_id"] for row in example.read_rows(file="samples.csv")}
    for variant in ("plain", "drafted", "assisted"):
        cell = find_grid_cell(cells, variant, TOO_LONG, 4)
        assert (cell["status"], cell["tokens_per_s"]) == ("unsupported", None)
        assert "253 + 4 tokens is past the model's context of 256" in cell["reason"]
        assert cell["cell_id"] not in timed


def test_a_draft_with_a_larger_vocabulary_is_refused(cells):
    for cell in filter_cells(cells, variant="larger_vocabulary"):
        assert cell["status"] == "unsupported"
        assert "another vocabulary (4,096 tokens, the model 512)" in cell["reason"]


def test_a_draft_whose_tokens_have_other_ids_is_refused(example, cells, target):
    file = shutil.copytree(target, example.directory / "shuffled") / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    file.write_text(json.dumps(tokenizer))
    speculate = {"draft": "shuffled", "engine": "torch", "precision": "fp32"}
    variants = {"v": {"engine": "torch", "speculate": speculate}}
    workloads = {"grid": {"prompt_tokens": 16, "new_tokens": 4}}
    (cell,) = example.run_and_load("shuffled", status=1, variants=variants, workloads=workloads)
    assert cell["status"] == "unsupported"
    assert "another vocabulary (its tokenizer gives other ids)" in cell["reason"]
