"""A merged adapter is the model that was trained, or is refused with the cause."""

import shutil

import pytest

import tiny_models
from gensweep.core.errors import UserError
from gensweep.core.model_files import read_configs
from model_preparation import compute_logits, load_model, resolve_model, update_json
from tiny_models import EOS, VOCABULARY

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

TIED = {"tie_word_embeddings": True}
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
EMBEDDINGS = ["embed_tokens", "lm_head"]
NEW_TOKENS = {**ATTENTION, "trainable_token_indices": [VOCABULARY, VOCABULARY + 1]}


def train_adapter(source, directory, added_count=0, save_options=None, **lora_options):
    """Saves a LoRA whose every trainable weight has moved, and returns the unmerged model."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    base = load_model(source)
    if added_count:
        base.resize_token_embeddings(VOCABULARY + added_count)
    model = get_peft_model(base, LoraConfig(**lora_options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(directory, **save_options or {})
    return model


def assert_same_logits(actual, expected, token_ids=(5, 6, 7, 8)):
    import torch

    logits = compute_logits(actual, token_ids), compute_logits(expected, token_ids)
    torch.testing.assert_close(*logits, atol=2e-3, rtol=1e-3)


CASES = {
    "attention": (TIED, ATTENTION),
    "tied_head": (TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "tied_embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied_updates": (TIED, {"target_modules": EMBEDDINGS, "ensure_weight_tying": True}),
    "saved_head": (TIED, {**ATTENTION, "modules_to_save": ["lm_head"]}),
    "dora": ({}, {**ATTENTION, "use_dora": True}),
    "t5_head": ({"model_type": "t5"}, {"target_modules": ["q", "lm_head"]}),
    "added_tokens": ({}, {**ATTENTION, "added_count": 2}),
    "added_saved": (TIED, {**ATTENTION, "modules_to_save": EMBEDDINGS, "added_count": 8}),
    "added_lora": ({}, {"target_modules": EMBEDDINGS, "added_count": 2}),
    "added_trainable": ({}, {**NEW_TOKENS, "added_count": 2}),
    "added_rows_only": (
        TIED,
        {**NEW_TOKENS, "added_count": 2, "save_options": {"save_embedding_layers": False}},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_merge_and_the_quality_reference_equal_the_trained_model(tmp_path, tiny_model, case):
    from peft import PeftModel

    base_options, options = CASES[case]
    base = tiny_model(**base_options)
    trained = train_adapter(base, tmp_path / "adapter", **options)
    source = resolve_model(tmp_path, base, adapter=tmp_path / "adapter")
    vocab_size = VOCABULARY + options.get("added_count", 0)
    assert source.info.vocab_size == vocab_size

    merged, token_ids = load_model(source.directory), (5, 6, vocab_size - 1, 8)
    assert_same_logits(merged, trained, token_ids)
    reference = PeftModel.from_pretrained(load_model(source.without_adapter), source.adapter)
    assert_same_logits(reference, trained, token_ids)
    if case in ("attention", "tied_head"):  # engines other than transformers trust this flag
        assert merged.config.tie_word_embeddings == (case == "attention")


@pytest.mark.parametrize("saved", ["tokenizer", "template_file", "template_in_config"])
def test_the_adapters_template_and_end_token_are_used(tmp_path, tiny_model, saved):
    from transformers import AutoTokenizer

    adapter, template = tmp_path / "adapter", "{{ messages[0].content }}<|im_end|>"
    train_adapter(tiny_model(), adapter, added_count=1, **ATTENTION)
    if saved == "tokenizer":
        tokenizer = tiny_models.build_tokenizer(chat=False)
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
        tokenizer.chat_template = template
        tokenizer.save_pretrained(adapter)
    elif saved == "template_file":
        (adapter / "chat_template.jinja").write_text(template)
    else:
        shutil.copy(tiny_model() / "tokenizer_config.json", adapter)
        update_json(adapter / "tokenizer_config.json", chat_template=template)
    source = resolve_model(tmp_path, tiny_model(), adapter=adapter)
    assert AutoTokenizer.from_pretrained(source.directory).chat_template == template
    expected_ids = [EOS, VOCABULARY] if saved == "tokenizer" else [EOS]
    assert list(source.info.eos_ids) == expected_ids
    assert read_configs(source.directory)[1]["eos_token_id"] == expected_ids


def test_a_value_head_and_an_invalid_generation_config_do_not_stop_a_merge(tmp_path, tiny_model):
    import torch
    from safetensors.torch import load_file, save_file

    base = shutil.copytree(tiny_model(), tmp_path / "base")
    update_json(base / "generation_config.json", temperature=0.9, top_p=0.6)
    trained = train_adapter(base, tmp_path / "adapter", **ATTENTION)
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file(load_file(file) | {"v_head.summary.bias": torch.zeros(1)}, file)
    source = resolve_model(tmp_path, base, adapter=tmp_path / "adapter")
    assert_same_logits(load_model(source.directory), trained)


def test_adapter_files_beside_weights_are_applied_only_as_the_config_says(tmp_path, tiny_model):
    directory = shutil.copytree(tiny_model(), tmp_path / "output")
    trained = train_adapter(tiny_model(), directory, **ATTENTION)
    with pytest.raises(UserError, match=r"holds adapter_config\.json beside full weights"):
        resolve_model(tmp_path, directory)
    applied = resolve_model(tmp_path, directory, adapter=directory)
    assert_same_logits(load_model(applied.directory), trained)
    assert_same_logits(load_model(applied.without_adapter), load_model(tiny_model()))

    merged = trained.merge_and_unload()
    merged.save_pretrained(directory)
    assert_same_logits(
        load_model(resolve_model(tmp_path, directory, merged=True).directory), merged
    )


def test_an_adapter_named_as_the_source(tmp_path, tiny_model):
    train_adapter(tiny_model(), tmp_path / "adapter", **ATTENTION)
    with pytest.raises(UserError, match=r"is an adapter, not a model\. Write \{source: /"):
        resolve_model(tmp_path, tmp_path / "adapter")


def test_a_merge_that_changes_the_logits_is_refused(tmp_path, tiny_model, monkeypatch):
    from peft.tuners.lora import Linear

    train_adapter(tiny_model(), tmp_path / "adapter", **ATTENTION)
    get_delta = Linear.get_delta_weight
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *args: 0.9 * get_delta(*args))
    with pytest.raises(UserError, match="logits differ from the unmerged model's"):
        resolve_model(tmp_path, tiny_model(), adapter=tmp_path / "adapter")


def test_adapters_that_cannot_be_merged(tmp_path, tiny_model):
    from peft import LoraConfig, PromptTuningConfig, get_peft_model

    configs = {
        "peft_type PROMPT_TUNING, which cannot be merged": PromptTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=4
        ),
        "cannot be merged into the weights: aLoRA": LoraConfig(
            task_type="CAUSAL_LM", alora_invocation_tokens=[5]
        ),
        "changes no weight when merged": LoraConfig(),
    }
    for message, config in configs.items():
        get_peft_model(load_model(tiny_model()), config).save_pretrained(tmp_path / "adapter")
        with pytest.raises(UserError, match=message):
            resolve_model(tmp_path, tiny_model(), adapter=tmp_path / "adapter")


def test_a_pickled_adapter_needs_consent_and_cannot_resize(tmp_path, tiny_model):
    adapter, options = tmp_path / "adapter", {"safe_serialization": False}
    train_adapter(tiny_model(), adapter, added_count=2, save_options=options, **ATTENTION)
    with pytest.raises(UserError, match="allow_pickle: true"):
        resolve_model(tmp_path, tiny_model(), adapter=adapter)
    with pytest.raises(UserError, match="resizes the embeddings from 512 to 514 rows"):
        resolve_model(tmp_path, tiny_model(), adapter=adapter, allow_pickle=True)


@pytest.mark.parametrize(
    "other",
    [
        {"hidden_size": 64},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 3},
        {"model_type": "gpt2"},
    ],
    ids=str,
)
def test_an_adapter_of_another_model(tmp_path, tiny_model, other):
    train_adapter(tiny_model(**other), tmp_path / "adapter")
    with pytest.raises(UserError, match="adapter was not trained on this model"):
        resolve_model(tmp_path, tiny_model(), adapter=tmp_path / "adapter")
