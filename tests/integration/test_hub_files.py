"""Which of a repository's files are fetched, and what the Hub's errors mean, in one process."""

import json
import shutil

import pytest

from gensweep.core.errors import UserError
from mock_hub import MockHub
from model_preparation import load_model, resolve_model

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    with MockHub() as server:
        url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_shards_come_from_the_index_and_planning_downloads_no_weights(tmp_path, hub, tiny_model):
    import torch

    model, directory = load_model(tiny_model()), tmp_path / "sharded"
    weights = model.state_dict() | {"v_head.summary.bias": torch.ones(1)}
    model.save_pretrained(directory, state_dict=weights, max_shard_size="600KB")
    files = {
        name.replace("model-0", "part-0"): body for name, body in read_files(directory).items()
    }
    index = "model.safetensors.index.json"
    files[index] = files[index].replace(b"model-0", b"part-0")
    files |= {"source.spm": b"s", "target.spm": b"t", "additional_chat_templates/a.jinja": b"a"}
    hub.push("org/tiny", files | {"model-old.safetensors": b"x", "consolidated.safetensors": b"x"})

    planned = resolve_model(tmp_path, "org/tiny", run_jobs=False)
    assert planned.parameters == model.num_parameters()
    assert not [name for name in hub.downloads if name.endswith(".safetensors")]
    source = resolve_model(tmp_path, "org/tiny")
    assert sorted(hub.downloads) == sorted(files)
    assert all(map(torch.equal, load_model(source.directory).parameters(), model.parameters()))


def test_an_adapter_with_added_tokens(tmp_path, hub, tiny_model):
    from peft import LoraConfig, get_peft_model

    base = load_model(tiny_model())
    base.resize_token_embeddings(520, mean_resizing=False)
    model = get_peft_model(base, LoraConfig(init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    hub.push("org/base", read_files(tiny_model()))
    hub.push("org/adapter", read_files(tmp_path / "adapter"))
    source = resolve_model(tmp_path, "org/base", adapter="org/adapter")
    assert source.info.vocab_size == load_model(source.directory).config.vocab_size == 520


def test_code_in_another_repository_is_fetched_only_on_opt_in(tmp_path, hub, tiny_model):
    directory = shutil.copytree(tiny_model(), tmp_path / "tuned")
    config = json.loads((directory / "config.json").read_bytes())
    config["auto_map"] = {"AutoModelForCausalLM": "org/code--own.OwnModel"}
    (directory / "config.json").write_text(json.dumps(config))
    code = {"own.py": b"from .layers import OwnModel\n", "layers.py": b"OwnModel = 1\n"}
    hub.push("org/code", read_files(tiny_model()) | code)

    assert resolve_model(tmp_path, directory).directory == directory and not hub.requests
    files = read_files(resolve_model(tmp_path, directory, trust_remote_code=True).directory)
    assert json.loads(files["config.json"])["auto_map"] == {"AutoModelForCausalLM": "own.OwnModel"}
    assert code.items() <= files.items()


def test_a_rate_limit_is_retried_and_then_named(tmp_path, hub, tiny_model):
    commit = hub.push("org/tiny", read_files(tiny_model()))
    hub.rate_limited_count = 100
    with pytest.raises(UserError, match=r"rate limit .*HTTP 429"):
        resolve_model(tmp_path, "org/tiny")
    hub.rate_limited_count = 2
    assert resolve_model(tmp_path, "org/tiny").about["revision"] == commit


def test_a_token_without_permission_is_not_a_network_error(tmp_path, hub, tiny_model):
    hub.push("org/tiny", read_files(tiny_model()))
    hub.forbidden.add("org/tiny")
    with pytest.raises(UserError, match=r"denied access to org/tiny \(HTTP 403\).*token"):
        resolve_model(tmp_path, "org/tiny")
