"""`variants: auto`, and the candidates behind it."""

import json
from pathlib import Path

import pytest

from gensweep.config import candidates
from gensweep.config.load import load_config
from gensweep.core.errors import UserError
from gensweep.engines import load_engine_class
from gensweep.plan.options import RunOptions
from gensweep.plan.sweep import plan_sweep
from gensweep.servers import vllm
from gensweep.store import hub
from mock_nvml import patch_nvml

SIZES = {"vocab_size": 512, "eos_token_id": 2, "max_position_embeddings": 256}
CONFIGS = {
    "llama": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "gpt2": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
    "t5": {"model_type": "t5", "is_encoder_decoder": True, "decoder_start_token_id": 0},
    "novel": {"model_type": "novel"},
}
SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    from numpy import float32, zeros
    from safetensors.numpy import save_file

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(candidates, "has_device", lambda _: False)
    for name, config in CONFIGS.items():
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(config | SIZES))
        save_file({"weight": zeros((10, 10), float32)}, f"{name}/model.safetensors")


@pytest.fixture
def mock_hub(monkeypatch):
    """Parameter counts by repository. Any other repository is gated."""
    counts = {}

    def fetch_pin(repository, _):
        if repository not in counts:
            raise UserError(f"{repository} is gated.")
        return hub.Pin("0" * 40, ["config.json"], CONFIGS["llama"] | SIZES, {}, counts[repository])

    monkeypatch.setattr(hub, "_fetch_pin", fetch_pin)
    return counts


def load_auto(models, variants="auto"):
    Path("auto.yaml").write_text(
        f"models: {json.dumps(models)}\nvariants: {variants}\n"
        "datasets: {d: {prompts: [Hello]}}\nworkloads: {w: {dataset: d}}\n"
    )
    return load_config(Path("auto.yaml"))


def list_names(config, model):
    return [name for name, one in config.variants.items() if model in (one.models or [model])]


def test_each_model_gets_only_variants_that_it_supports():
    config = load_auto({name: name for name in CONFIGS})
    listings = plan_sweep(config, Path("auto.yaml"), RunOptions()).plan.listings
    assert [one.cell.unsupported for one in listings if one.cell.unsupported] == []

    names = {model: list_names(config, model) for model in CONFIGS}
    assert {own[0] for own in names.values()} == {"baseline"}
    assert {"llamacpp_q6_k", "openvino_int4", "onnxruntime_int8_ngram"} <= set(names["llama"])
    assert "openvino_int8_self" in names["gpt2"]
    assert not [name for name in names["gpt2"] + names["t5"] if name.startswith("onnx")]
    assert {"ctranslate2_int8", "torch_int8_decoder_dynamic"} <= set(names["t5"])
    assert {config.variants[name].engine[0] for name in names["novel"]} == {"torch"}


def test_the_tables_name_only_what_the_engines_declare():
    for engine, precisions in candidates.CPU_PRECISIONS.items():
        assert set(precisions) <= set(load_engine_class(engine).precisions)
    assert set(candidates.TORCH_PRECISIONS) <= set(load_engine_class("torch").precisions)


def test_models_have_their_own_baseline_and_draft_and_loading_writes_nothing(mock_hub):
    mock_hub |= {SMOL.format("135M"): 10**6, SMOL.format("360M"): 10**6, "Qwen/Qwen3-32B": 10**13}
    config = load_auto({"smol": SMOL.format("360M"), "qwen": "Qwen/Qwen3-32B"})

    baselines = [config.variants[list_names(config, model)[0]] for model in ("smol", "qwen")]
    assert [one.precision for one in baselines] == [["fp32"], ["bf16"]]
    drafted = config.variants["onnxruntime_int8_draft"]
    assert (drafted.models, drafted.speculate[0].draft.source) == (["smol"], SMOL.format("135M"))
    assert "onnxruntime_fp32" not in list_names(config, "qwen")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("source", "sibling"),
    [
        (SMOL.format("1.7B"), SMOL.format("135M")),
        ("HuggingFaceTB/SmolLM2-360M", "HuggingFaceTB/SmolLM2-135M"),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", "Qwen/Qwen2.5-Coder-0.5B-Instruct"),
        ("Qwen/Qwen3-30B-A3B", "Qwen/Qwen3-0.6B"),
        ("meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.2-1B-Instruct"),
        ("google/gemma-3-12b-it", "google/gemma-3-1b-it"),
    ],
)
def test_a_family_has_its_smallest_model_as_the_draft(source, sibling, mock_hub, tmp_path):
    assert candidates.find_sibling(source, tmp_path) is None
    mock_hub[sibling] = 1
    assert candidates.find_sibling(source, tmp_path) == sibling
    assert candidates.find_sibling(sibling, tmp_path) is None


def test_a_gpu_gets_its_own_variants_with_a_static_draft(monkeypatch):
    monkeypatch.setattr(candidates, "has_device", lambda _: True)
    monkeypatch.setattr(vllm, "read_package_version", lambda *_: None)
    with patch_nvml():
        variants = load_auto({"m": "llama"}).variants
    assert list(variants) == [
        *("baseline", "static_bf16", "static_fp8", "static_int4"),
        *("static_bf16_ngram", "static_bf16_self"),
    ]
    assert {one.device[0] for one in variants.values()} == {"cuda"}
    assert variants["static_bf16_self"].speculate[0].options == {"decode": "static"}


def test_another_word_and_a_bad_model_are_named_with_their_lines():
    with pytest.raises(UserError, match=r"line 2: variants = 'all': should be `auto`"):
        load_auto({"m": "llama"}, "all")
    with pytest.raises(UserError, match=r"line 1: models\.m"):
        load_auto({"m": "./absent"})
