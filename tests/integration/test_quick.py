"""`gensweep quick`."""

import json

import pytest

from gensweep.core.machine import has_device
from job_examples import (
    build_early_stopping_model,
    generate_completions,
    generate_continuation,
    load,
)
from sweeps import Project

pytestmark = pytest.mark.slow

PROMPTS = ["null", "A code block is a piece of program text: it is executed as a unit", "007"]


def test_json_is_one_object_for_a_padded_batch_without_a_pad_token(tmp_path):
    directory = build_early_stopping_model(tmp_path / "model", "llama", 58)
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        settings = json.loads((directory / name).read_bytes())
        (directory / name).write_text(
            json.dumps({k: v for k, v in settings.items() if "pad_" not in k})
        )
    model, tokenizer = load(directory)
    assert tokenizer.pad_token is None
    prompts = tokenizer(PROMPTS)["input_ids"]
    lengths = [len(generate_continuation(model, ids, max_new_tokens=12)) for ids in prompts]
    assert len(set(lengths)) > 1

    project = Project(tmp_path)
    flags = "--max-new-tokens 12 --threads 1 --num-warmup-iterations 2 --num-profiling-iterations 3"
    done = project.run_command(
        "quick", "--model", "model", "--prompts", *PROMPTS, *flags.split(), "--json"
    )
    summary = json.loads(done.stdout)

    assert summary["texts"] == generate_completions(model, tokenizer, PROMPTS, max_new_tokens=12)
    assert summary["num_input_tokens"] == max(map(len, prompts))
    assert summary["num_output_tokens"] == max(lengths)
    assert (summary["output_tokens"], summary["batch_size"]) == (sum(lengths), 3)
    calls = [
        call for call in project.read_rows("quick", "samples.csv") if call["phase"] != "retaken"
    ]
    assert [call["phase"] for call in calls] == ["warmup"] * 2 + ["timed"] * 3
    seconds = sum(float(call["latency_ms"]) for call in calls[2:]) / 3000
    assert summary["average_time"] == pytest.approx(seconds)
    assert summary["num_tokens_per_second"] == pytest.approx(max(lengths) / seconds)
    assert summary["tokens_per_s"] == pytest.approx(sum(lengths) / seconds, rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--precision", "int9"],
            "--precision int9: unknown precision 'int9'. Did you mean 'int8'",
        ),
        (["--num-profiling-iterations", "0"], "--num-profiling-iterations 0: should be greater"),
        (["--model", "./nowhere"], "--model ./nowhere: "),
        (["--prompts", "a", " "], "--prompts: one of them is empty"),
        pytest.param(
            ["--device", "cuda"],
            "--device cuda: this machine has no such device",
            marks=pytest.mark.skipif(has_device("cuda"), reason="needs a machine without a GPU"),
        ),
    ],
)
def test_a_bad_flag_is_named_and_nothing_runs(tmp_path, flags, message):
    done = Project(tmp_path).run_command(
        "quick", "--model", ".", "--prompts", "a", "--json", *flags, status=2
    )
    assert (done.stdout, list(tmp_path.iterdir())) == ("", [])
    assert done.stderr.startswith(f"error: {message}")
