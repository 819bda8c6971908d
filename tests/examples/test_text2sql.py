"""examples/text2sql.yaml on a tiny T5 with a LoRA adapter."""

import json
import shutil

import numpy as np
import pytest

from gensweep.config.load import load_config
from gensweep.data.sampling import sample_dataset
from job_examples import (
    EXAMPLES,
    Example,
    filter_cells,
    find_cell,
    generate_completions,
    generate_continuation,
    list_texts,
    load,
    run_snippet,
)

pytestmark = pytest.mark.slow

SAMPLE, INPUT_TOKENS = 6, 150
SEARCH = {"num_beams": 4, "early_stopping": True, "max_new_tokens": 8}
RECORDS = json.loads((EXAMPLES / "spider_sample" / "dev.json").read_bytes())
DRAWN = [RECORDS[i] for i in np.random.default_rng(42).choice(len(RECORDS), SAMPLE, replace=False)]


@pytest.fixture(scope="module")
def example(tmp_path_factory, tiny_model):
    example = Example(tmp_path_factory.mktemp("text2sql"), "text2sql")
    config = example.config
    config["models"]["t5"] = {"source": tiny_model("t5"), "adapter": "adapter"}
    config["datasets"]["spider"]["sample"] = SAMPLE
    config["variants"]["ct2"]["precision"] = "fp32"
    config["workloads"]["beams"] |= {"max_new_tokens": 8, "max_input_tokens": INPUT_TOKENS}
    config["workloads"]["beams"]["batch_size"] = 4
    config["workloads"]["sampled"] = {
        "dataset": "spider",
        "chat_template": False,
        "max_new_tokens": 8,
        "max_input_tokens": INPUT_TOKENS,
        "temperature": 1.0,
        "samples_per_prompt": 3,
        "batch_size": 9,
    }
    config["quality"] = {"max_positions": 128}
    return example


@pytest.fixture(scope="module")
def adapted(example, tiny_model):
    """The model with its adapter, unmerged."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSeq2SeqLM

    torch.manual_seed(0)
    lora = LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q", "v"], init_lora_weights=False)
    model = get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(tiny_model("t5")), lora)
    model.save_pretrained(example.directory / "adapter")
    return model.eval()


@pytest.fixture(scope="module")
def cells(example, adapted):
    return example.run_and_load()


@pytest.fixture(scope="module")
def baseline(cells):
    return find_cell(cells, variant="fp32", workload="beams")


def test_every_cell_runs_offline(cells):
    assert [(cell["status"], cell["reason"]) for cell in cells] == [("ok", None)] * 8


def test_truncation_is_counted_and_spares_the_question(baseline, tiny_model):
    shortened = 0
    for prompt, record in zip(baseline["prompt_set"], DRAWN, strict=True):
        assert prompt["text"].endswith(f"{record['question']}\nSQL:")
        assert prompt["reference"] == record["query"]
        assert prompt["tokens"] == len(load(tiny_model("t5"))[1](prompt["text"])["input_ids"])
        assert prompt["tokens"] <= INPUT_TOKENS
        shortened += prompt["text"].split("\n\n")[0] not in read_full_schemas()
    assert baseline["truncated_prompts"] == shortened > 0


def read_full_schemas():
    sample = sample_dataset(load_config(EXAMPLES / "text2sql.yaml").datasets["spider"])
    return {record.messages[-1]["content"].split("\n\n")[0] for record in sample.records}


def test_the_adapter_reaches_the_baseline_and_another_engine(cells, baseline, adapted, tiny_model):
    base, tokenizer = load(tiny_model("t5"))
    prompts = [prompt["text"] for prompt in baseline["prompt_set"]]
    expected = generate_completions(adapted, tokenizer, prompts, **SEARCH)
    assert expected != generate_completions(base, tokenizer, prompts, **SEARCH)
    assert expected != generate_completions(adapted, tokenizer, prompts, max_new_tokens=8)
    assert list_texts(baseline) == expected
    assert list_texts(find_cell(cells, variant="ct2", workload="beams")) == expected


def test_the_adapter_free_model_is_the_control(example, cells, baseline):
    assert len(list((example.cache / "prepare_model").glob("*/model"))) == 1
    assert baseline["top1_agreement"] == baseline["adapter_kept"] == 1
    assert 0 < baseline["control_top1"] < 0.9
    for cell in filter_cells(cells, variant="dynamic"):
        assert 0 < cell["control_top1"] < 0.9
        assert cell["top1_agreement"] > cell["control_top1"]
        assert cell["adapter_kept"] > 0.3


def test_the_two_dynamic_schemes_quantize_different_shares(cells, baseline):
    whole = find_cell(cells, precision="int8_dynamic", workload="beams")
    decoder = find_cell(cells, precision="int8_decoder_dynamic", workload="beams")
    assert whole["quantized_share"] == 1
    assert 0.4 < decoder["quantized_share"] < 0.8
    assert whole["artifact_mb"] < decoder["artifact_mb"] < baseline["artifact_mb"]
    assert min(whole["kl"], decoder["kl"]) > 100 * baseline["kl"]


def test_rollouts_count_sequences_and_not_beams(example, baseline):
    calls = filter_cells(
        example.read_rows(file="samples.csv"), cell_id=baseline["cell_id"], phase="timed"
    )
    assert [int(call["sequences"]) for call in calls] == [4, 4, 4, 4]  # 6 records, so 2 repeat
    seconds = sum(float(call["latency_ms"]) for call in calls) / 1000
    assert baseline["requests_per_s"] == pytest.approx(16 / seconds, rel=1e-3)
    lengths = [output["tokens"] for output in baseline["outputs"]]
    assert len(lengths) == SAMPLE
    assert sum(lengths) + 2 <= baseline["output_tokens"] <= sum(lengths) + 2 * 8 <= (SAMPLE + 2) * 8


def test_samples_per_prompt_draws_different_rollouts(cells):
    for cell in filter_cells(cells, workload="sampled"):
        assert [output["prompt"] for output in cell["outputs"]] == sorted([*range(SAMPLE)] * 3)
        assert len(set(list_texts(cell))) > 2 * SAMPLE
        assert cell["prompts"] == SAMPLE


def test_random_text_scores_no_query(example, cells):
    assert example.read_document()["datasets"]["spider"]["metric"] == "sql_execution"
    assert {cell["task_score"] for cell in cells} == {0}


def test_the_answers_snippet_loads_the_adapted_model(example, cells, adapted):
    answer = find_cell(example.read_document()["answers"], workload="beams")
    assert cells[answer["cell"]]["precision"] == "fp32"  # so few positions clear no int8 variant
    ids = [1, 40, 41, 42, 43]
    assert run_snippet(answer["snippet"], ids) == generate_continuation(
        adapted, ids, max_new_tokens=32
    )


def test_an_earlier_artifact_runs_as_it_is_and_only_at_its_precision(example, cells):
    exported = find_cell(cells, precision="int8_dynamic", workload="beams")
    shutil.copytree(exported["artifact"], example.directory / "earlier")
    variants = {
        precision: {"engine": "torch", "precision": precision, "artifact": "earlier"}
        for precision in ("int8_dynamic", "fp32")
    }
    workloads = {"beams": example.config["workloads"]["beams"]}
    right, wrong = example.run_and_load(
        "supplied", status=1, variants=variants, workloads=workloads, quality=False
    )
    assert list_texts(right) == list_texts(exported)
    assert (right["scheme"], right["export_s"]) == (exported["scheme"], None)
    assert right["artifact"] == str(example.directory / "earlier")
    assert (wrong["status"], wrong["tokens_per_s"]) == ("failed", None)
    assert "int8_dynamic" in wrong["reason"]


def test_sql_execution_scores_the_rows_that_an_output_gives(example, cells):
    (example.directory / "fixed.py").write_text(FIXED_QUERY)
    workload = {**example.config["workloads"]["beams"], "num_beams": 1, "max_new_tokens": 32}
    variants = {"fixed": {"engine": "fixed.py:Fixed"}}
    (cell,) = example.run_and_load("scored", variants=variants, workloads={"greedy": workload})
    assert RECORDS[0] in DRAWN
    assert cell["task_score"] == pytest.approx(1 / SAMPLE, rel=1e-5)


# Another query than the first record's reference, with the same rows.
FIXED_QUERY = """
from tokenizers import Tokenizer

class Fixed:
    def load(self, path, setup):
        tokenizer = Tokenizer.from_file(f"{path}/tokenizer.json")
        query = tokenizer.encode("select sum(1) from book", add_special_tokens=False)
        self.ids = [*query.ids, *setup.model.eos_ids]

    def generate(self, prompts, decoding, mark):
        return [self.ids[: decoding.max_new_tokens] for _ in prompts]
"""
