"""A model's own code runs only after `trust_remote_code: true`."""

import json
import shutil

import pytest

from job_examples import Example, generate_completions, list_texts, load

pytestmark = pytest.mark.slow

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({witness!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_shipped_code_runs_only_on_opt_in(tmp_path, tiny_model):
    example = Example(tmp_path, "self_speculative")
    example.environment["HF_MODULES_CACHE"] = str(tmp_path / "modules")
    directory, witness = shutil.copytree(tiny_model(), tmp_path / "own"), tmp_path / "ran"
    (directory / "own.py").write_text(CODE.format(witness=str(witness)))
    config = json.loads((directory / "config.json").read_bytes())
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config |= {"model_type": "own", "architectures": ["OwnModel"], "auto_map": classes}
    (directory / "config.json").write_text(json.dumps(config))
    del example.config["variants"]["drafted"]
    example.config["workloads"]["complete"]["max_new_tokens"] = 4

    (refused,) = example.run_and_load(status=1, models={"m": directory}, quality=False)
    assert refused["status"] == "failed"
    assert "set trust_remote_code: true" in refused["reason"]
    assert not witness.exists()

    trusted = {"source": directory, "trust_remote_code": True}
    (cell,) = example.run_and_load(models={"m": trusted}, quality=False)
    assert witness.exists()
    prompts = example.config["datasets"]["code"]["prompts"]
    assert list_texts(cell) == generate_completions(*load(tiny_model()), prompts, max_new_tokens=4)
