"""`gensweep init` writes a config that works as it is."""

import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

import tiny_models
from conformance_exports import MATRIX
from gensweep.cli.main import main
from gensweep.config.load import load_config
from gensweep.core.machine import has_device
from gensweep.data.sampling import sample_dataset
from mock_nvml import patch_nvml
from sweeps import Project

PROMPTS = ["First prompt", "Second, with a comma"]
TABLE = pd.DataFrame({"prompt": PROMPTS})
WRITERS = {
    "p.csv": lambda path: TABLE.to_csv(path, index=False),
    "p.tsv": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "p.json": lambda path: TABLE.to_json(path, orient="records"),
    "p.jsonl.gz": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "p.parquet": TABLE.to_parquet,
    "my #1: {prompts}.TXT": lambda path: path.write_text("\n".join(PROMPTS)),
    "p.md": lambda path: path.write_text("\n".join(PROMPTS)),
}


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def init(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["gensweep", "init", *map(str, arguments)])
        assert main() == status
        return "".join(capsys.readouterr())

    return init


def read_prompts(file="sweep.yaml"):
    sample = sample_dataset(load_config(Path(file)).datasets["prompts"])
    return [record.messages[-1]["content"] for record in sample.records]


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_prompt_file_from_a_config_in_another_directory(init, tiny_model, name):
    WRITERS[name](Path(name))
    output = init("--model", tiny_model(), "--prompts", name, "-o", "configs/a b.yaml")
    assert "Next: gensweep run 'configs/a b.yaml'" in output
    assert read_prompts("configs/a b.yaml") == PROMPTS


def test_a_whole_file_and_an_unusual_field_each_have_a_flag(init, tiny_model):
    Path("code.py").write_text("def f():\n    pass\n")
    Path("odd.csv").write_text("id,body\n1,Hello\n")
    for file, flags, prompt in [
        ("code.py", ["--whole-file"], "def f():\n    pass\n"),
        ("odd.csv", ["--field", "body"], "Hello"),
    ]:
        arguments = "--model", tiny_model(), "--prompts", file, "-o", f"{file}.yaml"
        assert f"use {flags[0]}" in init(*arguments, status=2)
        init(*arguments, *flags)
        assert read_prompts(f"{file}.yaml") == [prompt]


@pytest.mark.skipif(has_device("cuda"), reason="a GPU gets other engines")
@pytest.mark.parametrize(
    ("model_type", "first"), [("llama", "onnxruntime"), ("t5", "ctranslate2"), ("gpt2", None)]
)
def test_the_engines_suit_the_architecture(init, tiny_model, model_type, first):
    init("--model", tiny_model(model_type))
    engines = [variant.engine[0] for variant in load_config(Path("sweep.yaml")).variants.values()]
    assert (engines[0], len(engines)) == ("torch", 3)
    assert engines[1] == first if first else "onnxruntime" not in engines


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["t5", "gpt2"])
def test_every_suggestion_in_the_comments_plans_without_an_unsupported_cell(
    init, tmp_path, tiny_model, model_type
):
    init("--model", tiny_model(model_type))
    file = Path("sweep.yaml")
    suggested, count = re.subn(r"(?m)^  # (\w+: \{)", r"  \1", file.read_text("utf-8"))
    assert count >= 2
    # Speculation takes no batches, so the two suggestions are tried apart.
    for without in ("bulk", "lookup") if "lookup" in suggested else ("lookup",):
        file.write_text(re.sub(rf"(?m)^  {without}: .*\n", "", suggested), "utf-8")
        stderr = Project(tmp_path).run("-n").stderr
        assert re.search(r"sweep: \d+ cells\n", stderr), stderr


@pytest.mark.skipif(has_device("cuda"), reason="a GPU gets other engines")
def test_each_of_several_models_gets_the_engines_that_run_it(init, tiny_model):
    for path, model_type in {"a/1.5": "llama", "b/1.5": "t5", "my: moe": "qwen3_moe"}.items():
        shutil.copytree(tiny_model(model_type), path)
    init("--model", "a/1.5", "--model", "b/1.5", "--model", "my: moe", "--model", "a/1.5")
    config = load_config(Path("sweep.yaml"))
    sources = {name: Path(model.source) for name, model in config.models.items()}
    cwd = Path.cwd()
    assert sources == {"1.5": cwd / "a/1.5", "1.5_2": cwd / "b/1.5", "my_moe": cwd / "my: moe"}
    engines = {
        name: [v.engine[0] for v in config.variants.values() if name in (v.models or sources)]
        for name in sources
    }
    assert engines == {
        "1.5": ["torch", "onnxruntime", "openvino"],
        "1.5_2": ["torch", "ctranslate2", "torch"],
        "my_moe": ["torch", "openvino", "llamacpp"],
    }


def test_a_gpu_gets_static_decoding_for_each_model_that_supports_it(init, tiny_model):
    shutil.copytree(tiny_model(), "causal")
    shutil.copytree(tiny_model("t5", forced_bos_id=5), "forced")
    with patch_nvml():
        init("--model", "causal", "--model", "forced")
    file = Path("sweep.yaml")
    file.write_text(file.read_text("utf-8").replace("# lookup:", "lookup:"), "utf-8")
    variants = load_config(file).variants
    variants.pop("vllm", None)
    static = {"decode": ["static"]}
    assert {name: (v.precision, v.options, v.models) for name, v in variants.items()} == {
        "baseline": (["bf16"], {}, None),
        **{f"static_{one}": ([one], static, ["causal"]) for one in ("bf16", "fp8", "int4")},
        "compiled": (["bf16"], {}, ["forced"]),
        "lookup": (["bf16"], static, ["causal"]),
    }
    assert all(variant.device == ["cuda"] for variant in variants.values())


@pytest.mark.parametrize("support", MATRIX["architectures"].values(), ids=MATRIX["architectures"])
def test_only_engines_that_pass_the_architecture_suite_are_offered(init, support):
    tiny_models.build_model(Path("model"), **support["config"])
    init("--model", "model")
    offered = set(re.findall(r"engine: (\w+)", Path("sweep.yaml").read_text("utf-8")))
    assert has_device("cuda") or len(offered) > 1
    assert not offered & set(support.get("unsupported", ()))


def test_an_architecture_that_llamacpp_cannot_convert_is_not_offered_on_it(init):
    from transformers import OPTConfig

    OPTConfig().save_pretrained("model")
    init("--model", "model")
    assert "llamacpp" not in Path("sweep.yaml").read_text("utf-8")


def test_nothing_is_overwritten(init, tiny_model):
    Path("sweep.yaml").write_text("mine")
    assert "sweep.yaml exists already" in init("--model", tiny_model(), status=2)
    assert Path("sweep.yaml").read_text() == "mine"
    init("--slurm")
    assert "executor: slurm" in Path("profiles/slurm/config.yaml").read_text()
    assert "exists already" in init("--slurm", status=2)


def test_bad_flags_are_named(init, tiny_model):
    Path("prompts.csv").write_text("prompt\na\n")
    assert "name a model" in init(status=2)
    output = init("--model", tiny_model(), "--prompts", "promts.csv", status=2)
    assert output.startswith("error: --prompts promts.csv: ")
    assert "Did you mean 'prompts.csv'?" in output
    assert not Path("sweep.yaml").exists()
