"""Checkpoints as trainers and publishers save them resolve to the model that they hold."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter

import tiny_models
from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.core.records import Prompt
from gensweep.plan.fingerprints import FileDigests
from gensweep.plan.graph import Graph
from gensweep.plan.models import estimate_parameter_count
from gensweep.plan.prompts import EncodingPlanner, plan_sample
from gensweep.specs.inputs import EncodingSpec
from gensweep.specs.stages import SamplingSpec
from gensweep.stages.encode_prompts import encode_prompts
from gensweep.stages.sample_dataset import sample_dataset
from gensweep.store.cache import read_record
from model_preparation import load_model, resolve_model, update_json
from tiny_models import EOS

pytestmark = pytest.mark.slow


@pytest.fixture
def checkpoint(tmp_path, tiny_model):
    return shutil.copytree(tiny_model(), tmp_path / "checkpoint")


def test_a_clean_checkpoint_is_used_in_place(tmp_path, tiny_model):
    source = resolve_model(tmp_path, tiny_model())
    assert (source.directory, source.job) == (tiny_model(), None)
    assert source.parameters == load_model(tiny_model()).num_parameters()


@pytest.mark.parametrize("max_shard_size", ["1GB", "200KB"])
def test_a_value_head_and_a_second_copy_are_left_out(tmp_path, checkpoint, max_shard_size):
    import torch

    model = load_model(checkpoint).bfloat16()
    (checkpoint / "model.safetensors").rename(checkpoint / "consolidated.safetensors")
    value_head = {"v_head.summary.weight": torch.ones(1, 128), "v_head.summary.bias": torch.ones(1)}
    weights = value_head | model.state_dict()
    model.save_pretrained(checkpoint, state_dict=weights, max_shard_size=max_shard_size)
    source = resolve_model(tmp_path, checkpoint)
    loaded = load_model(source.directory)
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    assert (source.parameters, source.dtype) == (model.num_parameters(), "bfloat16")
    size = sum(file.stat().st_size for file in source.directory.glob("*.safetensors"))
    assert size == pytest.approx(2 * model.num_parameters(), rel=0.01)


def test_a_copy_shares_its_key_but_never_links_to_the_original(tmp_path, checkpoint):
    (checkpoint / "consolidated.safetensors").touch()
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    first, second = resolve_model(tmp_path, checkpoint), resolve_model(tmp_path, copy)
    assert first.key == second.key
    assert (second.directory / "model.safetensors").resolve().parent == copy


def test_fp32_weights_are_not_narrowed_to_the_configs_dtype(tmp_path, checkpoint):
    update_json(checkpoint / "config.json", dtype="bfloat16")
    assert resolve_model(tmp_path, checkpoint).dtype == "float32"


@pytest.mark.parametrize("named_by", ["eos_token", "chat_template"])
def test_an_end_token_that_only_the_tokenizer_names(tmp_path, tiny_model, named_by):
    directory = shutil.copytree(tiny_model(vocab_size=520), tmp_path / "sft")
    tokenizer = tiny_models.build_tokenizer(chat=True)
    tokenizer.add_tokens(["<|im_end|>", "<end_of_turn>"], special_tokens=True)
    setattr(tokenizer, named_by, "<|im_end|>")
    tokenizer.save_pretrained(directory)
    source = resolve_model(tmp_path, directory)
    assert source.info.eos_ids == (EOS, 512)
    assert load_model(source.directory).generation_config.eos_token_id == [EOS, 512]


def test_special_tokens_in_the_format_of_codet5(tmp_path, tiny_model):
    from transformers import AutoTokenizer

    directory = shutil.copytree(tiny_model("t5"), tmp_path / "codet5")
    backend = tiny_models.build_tokenizer(chat=False).backend_tokenizer
    backend.model.save(str(directory))  # vocab.json and merges.txt
    (directory / "tokenizer.json").unlink()
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizer"}')
    sentinel = {"content": "<extra_id_0>", "lstrip": True, "normalized": True}
    update_json(directory / "special_tokens_map.json", additional_special_tokens=[sentinel])
    tokenizer = AutoTokenizer.from_pretrained(resolve_model(tmp_path, directory).directory)
    assert tokenizer.tokenize("a<extra_id_0>") == ["a", "<extra_id_0>"]


def test_a_sparse_config_is_resolved_once_and_outside_the_planner(tmp_path):
    directory = tmp_path / "gemma"
    directory.mkdir()
    text_config = {"model_type": "gemma3_text", "hidden_size": 64, "num_hidden_layers": 2}
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": text_config}
    update_json(directory / "config.json", **config)
    info = resolve_model(tmp_path, directory).info
    assert (info.vocab_size, info.context, info.eos_ids) == (262_208, 131_072, (1, 106))

    script = (
        "import pathlib, subprocess, sys, model_preparation; subprocess.run = None\n"
        "print(model_preparation.resolve_model(*map(pathlib.Path, sys.argv[1:])).info.vocab_size,"
        " {'torch', 'transformers', 'huggingface_hub'} & set(sys.modules))"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, tmp_path, directory]
    assert subprocess.check_output(command, env=variables, text=True) == "262208 set()\n"


def test_yarn_extends_the_context(tmp_path, checkpoint):
    rope = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    update_json(checkpoint / "config.json", rope_scaling=rope)
    assert resolve_model(tmp_path, checkpoint).info.context == 1024


def test_the_estimate_counts_every_expert():
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model("qwen3_moe", num_hidden_layers=2)
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).num_parameters()
    assert estimate_parameter_count(config.to_dict()) == pytest.approx(expected, rel=0.05)


def test_incomplete_weights_are_named(tmp_path, checkpoint):
    weights = checkpoint / "model.safetensors"
    for content in (weights.read_bytes()[:-1], b"version https://git-lfs.github.com/spec/v1\n"):
        weights.write_bytes(content)
        with pytest.raises(UserError, match=r"model\.safetensors is not a complete.*git lfs pull"):
            resolve_model(tmp_path, checkpoint)
    weights.unlink()
    index = {"weight_map": {"lm_head.weight": "part-2.safetensors"}}
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=r"lists part-2\.safetensors, which is missing"):
        resolve_model(tmp_path, checkpoint)


def test_template_kwargs_reach_the_prompts_and_their_key(tmp_path, checkpoint):
    template = "{{ messages[0].content }}{% if enable_thinking is false %} /no_think{% endif %}"
    (checkpoint / "chat_template.jinja").write_text(template)
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    texts, graph, cache_dir = [], Graph(tmp_path / "jobs"), tmp_path / "cache"
    dataset = Dataset(path=tmp_path / "chat.jsonl")
    sample = plan_sample(dataset, graph, cache_dir, FileDigests(cache_dir))
    job = SimpleNamespace(print_status=print)
    sample_dataset(TypeAdapter(SamplingSpec).validate_json(sample.job.spec), job)
    workload = {"prompt_tokens": None, "chat_template": None, "max_input_tokens": None}
    for variables in ({}, {"enable_thinking": False}):
        source = resolve_model(tmp_path, checkpoint, chat_template_kwargs=variables)
        planner = EncodingPlanner(source, cache_dir)
        entry = planner.add_timed(workload, sample)
        encode_prompts(TypeAdapter(EncodingSpec).validate_json(planner.add_job(graph).spec), job)
        texts += [prompt.text for prompt in read_record(entry, list[Prompt])]
    assert texts == ["Hi", "Hi /no_think"]
