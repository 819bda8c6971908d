"""`refresh_every`, `merge_adapter` and `logprobs`, from a sweep to its shipped directories."""

import importlib.util
import json
import shutil

import pytest

import tiny_models
from model_preparation import load_model
from sweeps import Project

pytestmark = pytest.mark.slow

PROMPTS = ["zebra crossings", "quokka habitats and what they eat there", "jukebox repair"]
WORKLOAD = {"dataset": "own", "max_new_tokens": 10, "batch_size": 3, "temperature": 0.8}
REFRESH_EVERY = 64
VARIANTS = {
    "peft": {"engine": "torch", "merge_adapter": False},
    "merged": {"engine": "torch"},
    "ct2": {"engine": "ctranslate2", "precision": "int8"},
}


def save_adapter(source, directory, seed, target_modules=("q_proj", "v_proj")):
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    config = LoraConfig(target_modules=list(target_modules), init_lora_weights=False)
    get_peft_model(load_model(source), config).save_pretrained(directory)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("rollouts"))
    model = tiny_models.build_model(project.directory / "model")
    save_adapter(model, project.directory / "first", seed=1)
    save_adapter(model, project.directory / "second", seed=2)
    variants = {name: {**one, "threads": 1} for name, one in VARIANTS.items()}
    project.write(
        models={"first": {"source": "./model", "adapter": "./first"}},
        datasets={"own": {"prompts": PROMPTS}},
        variants=variants | {"refused": {"engine": "ctranslate2", "merge_adapter": False}},
        workloads={
            "rl": WORKLOAD | {"top_k": 20, "logprobs": True, "refresh_every": REFRESH_EVERY}
        },
        quality={"max_positions": 128},
        price_per_hour=3.6,
    )
    project.run()
    return project


def find_cell(project, variant):
    document = project.read_document()
    pairs = zip(document["cells"], document["details"], strict=True)
    return next(pair for pair in pairs if pair[0]["variant"] == variant)


@pytest.mark.parametrize("variant", VARIANTS)
def test_rates_and_costs_count_one_refresh_per_interval(project, variant):
    cell, baseline = find_cell(project, variant)[0], find_cell(project, "peft")[0]
    interval_s = REFRESH_EVERY / cell["requests_per_s"] + cell["refresh_s"]
    assert cell["refresh_s"] > 0
    assert cell["amortized_requests_per_s"] == pytest.approx(REFRESH_EVERY / interval_s, rel=1e-4)
    assert cell["cost_per_1k_requests"] == pytest.approx(interval_s / REFRESH_EVERY, rel=1e-4)
    speedup = cell["amortized_tokens_per_s"] / baseline["amortized_tokens_per_s"]
    assert cell["speedup"] == pytest.approx(speedup, rel=1e-4)


def test_logprob_errors_are_rounding_at_fp32_and_larger_at_int8(project):
    peft, merged, int8 = (find_cell(project, variant)[0] for variant in VARIANTS)
    assert max(peft["logprob_error_max"], merged["logprob_error_max"]) < 1e-3
    assert int8["logprob_error_max"] > int8["logprob_error_mean"] > 1e-3
    assert peft["quality_gate"] == "pass"
    assert peft["adapter_kept"] == 1


def test_only_torch_runs_an_unmerged_adapter(project):
    cell = find_cell(project, "refused")[0]
    assert cell["status"] == "unsupported"
    assert "needs the torch engine" in cell["reason"]


def ship_variant(project, variant, directory):
    """The shipped run.py as a module."""
    cell_id = find_cell(project, variant)[0]["cell_id"]
    project.run_command("ship", "results/sweep", "--cell", cell_id, "-o", directory)
    spec = importlib.util.spec_from_file_location(f"run_{variant}", directory / "run.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def compute_source_logprobs(project, adapter, replies):
    import torch
    from peft import PeftModel

    model = PeftModel.from_pretrained(load_model(project.directory / "model"), adapter)
    logprobs = []
    for reply in replies:
        count = len(reply.token_ids)
        logits = model(torch.tensor([reply.prompt_ids + reply.token_ids])).logits[
            0, -count - 1 : -1
        ]
        scores = (logits / WORKLOAD["temperature"]).log_softmax(1)
        logprobs += scores[range(count), reply.token_ids].tolist()
    return logprobs


@pytest.mark.parametrize("variant", ["peft", "ct2"])
def test_a_shipped_directory_refreshes_and_returns_logprobs(project, variant, tmp_path):
    run = ship_variant(project, variant, tmp_path / "shipped")
    first, second = project.directory / "first", project.directory / "second"
    damaged = shutil.copytree(second, tmp_path / "damaged")
    (damaged / "adapter_model.safetensors").write_bytes(b"truncated")
    assert "\npeft==" in (tmp_path / "shipped" / "requirements-refresh.txt").read_text()
    assert str(project.directory) not in (tmp_path / "shipped" / "settings.json").read_text()

    def generate_rollouts():
        return [(one.token_ids, one.logprobs) for one in run.generate(PROMPTS, seed=0)]

    try:
        timed = [output["text"] for output in find_cell(project, variant)[1]["outputs"]]
        assert run.generate(PROMPTS, seed=0) == timed
        shipped = generate_rollouts()
        run.refresh(second)
        replies = run.generate(PROMPTS, seed=0)
        actual = [value for reply in replies for value in reply.logprobs]
        errors = {
            adapter: max(
                abs(ours - theirs)
                for ours, theirs in zip(
                    actual, compute_source_logprobs(project, adapter, replies), strict=True
                )
            )
            for adapter in (first, second)
        }
        assert errors[second] < (1e-3 if variant == "peft" else errors[first] / 3)
        refreshed = generate_rollouts()
        for invalid, message in ((tmp_path, "has no adapter_config"), (damaged, "no readable")):
            with pytest.raises(ValueError, match=message):
                run.refresh(invalid)
        assert generate_rollouts() == refreshed != shipped
        if variant == "peft":
            run.close()
            assert json.dumps(generate_rollouts()) == json.dumps(refreshed)
        run.refresh(first)
        assert generate_rollouts() == shipped
    finally:
        run.close()
