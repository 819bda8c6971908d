"""Every config in the README and the docs runs, with tiny models standing in for the Hub's."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
import yaml

from gensweep.config.load import load_config
from gensweep.config.sweep import Sweep
from job_examples import EXAMPLES
from sweeps import FAST, Project
from tools.reference.keys import build_schema

ROOT = EXAMPLES.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STAND_INS = {SMOL: "llama", SMOL.replace("135M", "360M"): "llama", "google/flan-t5-small": "t5"}


def find_config_blocks(page):
    """A page's YAML blocks that are sweep configs or parts of one, as opposed to profiles."""
    found = re.findall(r"(?ms)^```ya?ml\n(.*?)^```", page.read_text("utf-8"))
    return [block for block in found if Sweep.model_fields.keys() & set(yaml.safe_load(block))]


BLOCKS = {
    f"{page.name}-{number}": block
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, block in enumerate(find_config_blocks(page), 1)
}


def complete_config(block):
    """The block, with whatever sections it leaves to the reader."""
    given = yaml.safe_load(block)
    users = [*given.get("variants", {}).values(), *given.get("workloads", {}).values()]

    def list_names(key):
        values = [user[key] for user in users if key in user]
        return [name for v in values for name in (v if isinstance(v, list) else [v])]

    rest = {
        "models": dict.fromkeys(list_names("models") or ["model"], SMOL),
        "datasets": {name: {"prompts": ["Hello"]} for name in list_names("dataset")},
        "variants": {"base": {"engine": "torch"}},
        "workloads": {
            name: {"dataset": name, "max_new_tokens": 4} for name in given.get("datasets", ())
        }
        or {"grid": {"prompt_tokens": 8, "new_tokens": 8}},
    }
    missing = {key: value for key, value in rest.items() if key not in given}
    return block + (yaml.safe_dump(missing) if missing else "")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The user's own files, under the names that the docs give them."""
    directory = tmp_path_factory.mktemp("docs")
    shutil.copytree(EXAMPLES / "spider_sample", directory / "examples" / "spider_sample")
    shutil.copy(EXAMPLES / "tickets.csv", directory / "examples")
    shutil.copy(ROOT / "prompts.jsonl", directory)
    shutil.copy(EXAMPLES / "my_engine.py", directory)
    (directory / "my_prompts.csv").write_text("id,prompt\n1,Name a river.\n2,Count to ten.\n")
    for name in ("adapters/sql", "pruned_model", "envs/old/bin"):
        (directory / name).mkdir(parents=True)
    (directory / "envs/old/bin/python").write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n'
    )
    (directory / "envs/old/bin/python").chmod(0o755)
    return directory


@pytest.fixture(scope="module")
def project(directory, tiny_model):
    """A Hub id that is also a directory beside the config means that directory."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSeq2SeqLM

    models = {"llama": tiny_model(max_position_embeddings=2048), "t5": tiny_model("t5")}
    for name, kind in (STAND_INS | {"pruned_model": "llama"}).items():
        shutil.copytree(models[kind], directory / name, dirs_exist_ok=True)
    lora = LoraConfig(target_modules=["q", "v"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForSeq2SeqLM.from_pretrained(models["t5"]), lora)
    adapted.save_pretrained(directory / "adapters/sql")
    project = Project(directory)
    project.environment["HF_HUB_OFFLINE"] = "1"
    return project


@pytest.mark.parametrize("name", BLOCKS)
def test_the_block_is_valid_as_written(directory, name):
    text = complete_config(BLOCKS[name])
    (directory / "sweep.yaml").write_text(text, "utf-8")
    config = yaml.safe_load(text)
    assert list(load_config(directory / "sweep.yaml").variants) == list(config["variants"])
    jsonschema.validate(config, build_schema())


# A capacity search takes minutes, and test_server_sweeps.py runs one.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in BLOCKS if "llama-server" not in BLOCKS[name]])
def test_every_cell_of_the_block_runs(project, name):
    config = yaml.safe_load(complete_config(BLOCKS[name]))
    config["variants"] = {
        key: {"threads": 1, **variant} for key, variant in config["variants"].items()
    }
    project.write(**config, measure={**FAST, "warmup": 0, "repeats": 1})
    project.run("--cores", "1")
    rows = project.read_rows()
    assert {row["variant"] for row in rows} == set(config["variants"])
    assert [row["reason"] for row in rows if row["status"] != "ok"] == []
    assert all(float(row["tokens_per_s"]) > 0 for row in rows)


def test_the_error_in_the_reference_is_the_real_one(tmp_path, monkeypatch):
    from gensweep.core.errors import UserError

    monkeypatch.chdir(tmp_path)
    Path("my.yaml").write_text(BLOCKS["configuration.md-1"].replace("[int8, int4]", "int9"))
    with pytest.raises(UserError) as caught:
        load_config(Path("my.yaml"))
    assert f"error: {caught.value}\n" in (ROOT / "docs" / "configuration.md").read_text("utf-8")


def test_the_examples_page_lists_every_example():
    page = (ROOT / "docs" / "examples.md").read_text("utf-8")
    linked = set(re.findall(r"\(\.\./examples/(\S+\.yaml)\)", page))
    assert linked == {file.name for file in EXAMPLES.glob("*.yaml")}
