"""examples/code_generation.yaml and its 13B shape, on a tiny GPTBigCode."""

import json
import math
from pathlib import Path

import pytest

from gensweep.core.machine import has_device
from job_examples import (
    EXAMPLES,
    Example,
    build_early_stopping_model,
    filter_cells,
    find_cell,
    generate_completions,
    list_texts,
    load,
)

pytestmark = pytest.mark.slow

PROMPT = (EXAMPLES / "code_prompt.txt").read_text()
NEW_TOKENS, ROWS = 12, 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # One token in twelve ends the sequence, so sampled rows end at different times.
    return build_early_stopping_model(
        tmp_path_factory.mktemp("coder"), "gpt_bigcode", 42, n_positions=512
    )


@pytest.fixture(scope="module")
def prompt_tokens(model):
    return len(load(model)[1](PROMPT)["input_ids"])


@pytest.fixture(scope="module")
def example(tmp_path_factory, model, prompt_tokens):
    example = Example(tmp_path_factory.mktemp("code_generation"), "code_generation")
    config = example.config
    config["models"]["coder"] = model
    config["variants"]["weight_only"]["precision"] = ["int8", "int4"]
    for workload in config["workloads"].values():
        workload["max_total_tokens"] = prompt_tokens + NEW_TOKENS
    config["workloads"]["sampled"] |= {"batch_size": ROWS, "seed": [1234, 5]}
    config["workloads"]["no_room"] = {**config["workloads"]["greedy"], "max_total_tokens": 100}
    config["quality"] = False
    return example


@pytest.fixture(scope="module")
def cells(example):
    return example.run_and_load()


@pytest.fixture(scope="module")
def half(model):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model, dtype="float16")


def test_the_whole_file_is_one_raw_prompt(cells, prompt_tokens):
    for cell in filter_cells(cells, status="ok"):
        assert [prompt["text"] for prompt in cell["prompt_set"]] == [PROMPT]
        assert (cell["prompts"], cell["prompt_tokens"]) == (1, prompt_tokens)


def test_greedy_code_is_transformers_own_up_to_the_total_length(cells, model, half, prompt_tokens):
    cell = find_cell(cells, precision="fp16", workload="greedy")
    limit = prompt_tokens + NEW_TOKENS
    assert list_texts(cell) == generate_completions(
        half, load(model)[1], [PROMPT], max_length=limit
    )
    assert cell["seconds_per_token"] == pytest.approx(1 / cell["tokens_per_s"], rel=1e-4)


def test_seeded_sampling_is_transformers_own(cells, model, half):
    import torch

    tokenizer = load(model)[1]
    batch = tokenizer([PROMPT] * ROWS, return_tensors="pt")
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 100, "top_p": 0.95}
    seen = []
    for seed in (1234, 5):
        torch.manual_seed(seed)
        rows = half.generate(**batch, **sampling, max_new_tokens=NEW_TOKENS)
        new = rows[:, batch["input_ids"].shape[1] :]
        seen.append(list_texts(find_cell(cells, precision="fp16", workload="sampled", seed=seed)))
        assert seen[-1] == tokenizer.batch_decode(new, skip_special_tokens=True)
    assert seen[0] != seen[1]


def test_rows_that_end_early_count_only_their_own_tokens(example, cells):
    for cell in filter_cells(cells, workload="sampled", status="ok"):
        lengths = [output["tokens"] for output in cell["outputs"]]
        assert len(lengths) == ROWS
        assert min(lengths) < max(lengths) == NEW_TOKENS
        calls = filter_cells(example.read_rows(file="samples.csv"), cell_id=cell["cell_id"])
        assert [int(call["output_tokens"]) for call in calls] == [sum(lengths)] * 2


def test_int8_quantizes_every_matrix_and_int4_needs_cuda(cells):
    assert find_cell(cells, precision="int8", workload="greedy")["quantized_share"] == 1
    int4 = find_cell(cells, precision="int4", workload="greedy")
    assert (int4["status"], int4["peak_vram_mb"]) == ("unsupported", None)
    assert "CUDA" in int4["reason"]


def test_a_prompt_that_fills_the_total_length_is_unsupported(cells, prompt_tokens):
    cell = find_cell(cells, precision="fp16", workload="no_room")
    assert cell["status"] == "unsupported"
    assert f"{prompt_tokens} tokens leaves no room under max_total_tokens (100)" in cell["reason"]


@pytest.mark.skipif(has_device("cuda"), reason="needs a machine without a GPU")
def test_an_absent_device_stops_the_run_before_any_work(tmp_path):
    example = Example(tmp_path, "code_generation_13b")
    done = example.run(name="code_generation_13b", status=2)
    assert "variants.half.device = 'cuda': this machine has no such device" in done.stderr
    assert not (example.cache / "prepare_model").exists()


def test_the_13b_shape_has_13_billion_weights():
    import torch
    import yaml
    from transformers import AutoConfig, AutoModelForCausalLM

    from gensweep.stages.preparation.overrides import apply_overrides

    (shape,) = yaml.safe_load((EXAMPLES / "code_generation_13b.yaml").read_bytes())[
        "models"
    ].values()
    config = apply_overrides(
        AutoConfig.from_pretrained(EXAMPLES / shape["source"]), shape["overrides"]
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert 12.5e9 < model.num_parameters() < 13e9
    assert model.dtype == torch.float16


def test_random_weights_need_only_a_config(tmp_path):
    from safetensors import safe_open

    example = Example(tmp_path, "code_generation_13b")
    sizes = {"n_layer": 3, "n_embd": 64, "n_head": 4, "vocab_size": 300, "n_positions": 40}
    example.config["models"]["shape_13b"]["overrides"] = sizes
    fits, too_long = example.run_and_load(
        variants={"half": {**example.config["variants"]["half"], "device": "cpu"}},
        workloads={"grid": {"prompt_tokens": 32, "new_tokens": [8, 9], "batch_size": 2}},
    )
    assert (fits["prompt_tokens"], fits["output_tokens"]) == (32, 16)
    assert (fits["top1_agreement"], fits["quality_gate"]) == (None, None)
    assert "context of 40" in too_long["reason"]
    artifact = Path(fits["artifact"])
    assert json.loads((artifact / "config.json").read_bytes()).items() >= sizes.items()
    with safe_open(artifact / "model.safetensors", "numpy") as weights:
        shapes = [weights.get_slice(name).get_shape() for name in weights.keys()]  # noqa: SIM118
    assert sum(math.prod(s) for s in shapes if len(s) == 2) == 3 * 12 * 64**2 + (300 + 40) * 64
