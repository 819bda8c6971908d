"""CTranslate2's own failure modes. What every engine must do is in test_engines.py."""

import functools
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from conformance_process import ignore_mark
from gensweep.core.errors import UserError
from gensweep.core.model_files import read_configs
from gensweep.engines import get_unsupported_reason
from gensweep.engines.base import Decoding, Setup
from gensweep.engines.ctranslate2.engine import CTranslate2
from gensweep.engines.ctranslate2.exporter import MODEL_TYPES
from gensweep.engines.model_info import parse_model_info
from gensweep.engines.smoothing import measure_peaks, smooth_by_peak

pytestmark = pytest.mark.slow

PROMPT, CONTINUATION = list(range(100, 120)), [7, 300, 2, 41, 9]


def export_and_load(source, target, precision="fp32", **options):
    setup = Setup(parse_model_info(*read_configs(source)), precision, options=options)
    target.mkdir(exist_ok=True)
    CTranslate2.convert(source, target, setup)
    engine = CTranslate2()
    engine.load(target, setup)
    return engine, setup


def load_source_model(directory):
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    encoder_decoder = parse_model_info(*read_configs(directory)).encoder_decoder
    kind = AutoModelForSeq2SeqLM if encoder_decoder else AutoModelForCausalLM
    # Only eager attention applies Gemma 2's soft cap, as CTranslate2 does.
    model = kind.from_pretrained(directory, dtype="float32", attn_implementation="eager")
    return model.requires_grad_(False)


def compute_source_logits(model, prompt=PROMPT, continuation=CONTINUATION):
    import torch

    if model.config.is_encoder_decoder:
        return model(torch.tensor([prompt]), labels=torch.tensor([continuation])).logits[0].numpy()
    return model(torch.tensor([prompt + continuation])).logits[0, len(prompt) - 1 : -1].numpy()


def compute_logit_error(engine, source, prompt=PROMPT, continuation=CONTINUATION):
    expected = compute_source_logits(load_source_model(source), prompt, continuation)
    return np.abs(np.stack(list(engine.forced_logits(prompt, continuation))) - expected).max()


@pytest.fixture(scope="module")
def llama(tiny_model, tmp_path_factory):
    path = tmp_path_factory.mktemp("ctranslate2")
    return *export_and_load(tiny_model(), path), path


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gemma2", {"rope_theta": 1e6}),
        ("gpt_bigcode", {}),
        ("llama", {"dtype": "bfloat16"}),
    ],
)
def test_fp32_keeps_what_the_config_says(tiny_model, tmp_path, model_type, overrides):
    source = tiny_model(model_type, **overrides)
    assert compute_logit_error(export_and_load(source, tmp_path)[0], source) < 1e-3


@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
@pytest.mark.parametrize("vocab_size", [400, 600])
def test_ids_are_exact_when_the_tokenizer_has_another_size(
    tiny_model, tmp_path, model_type, vocab_size
):
    source = tiny_model(model_type, vocab_size=vocab_size)
    engine, _ = export_and_load(source, tmp_path)
    prompt = list(range(vocab_size - 10, vocab_size))
    (tokens,) = engine.generate([prompt], Decoding(12), ignore_mark)
    assert (
        tokens
        == compute_source_logits(load_source_model(source), prompt, tokens).argmax(1).tolist()
    )
    assert compute_logit_error(engine, source, prompt, prompt) < 1e-3


def test_a_long_source_is_not_truncated(tiny_model, tmp_path):
    source, prompt = tiny_model("t5"), [5] * 1024 + PROMPT
    assert compute_logit_error(export_and_load(source, tmp_path)[0], source, prompt) < 1e-3


def test_a_prompt_of_one_token_does_not_make_the_others_echo(llama):
    generate = functools.partial(llama[0].generate, decoding=Decoding(4, force_length=True))
    prompts, rows = [PROMPT, [7], PROMPT[:3]], []
    assert generate(prompts, mark=rows.append) == [
        generate([p], mark=ignore_mark)[0] for p in prompts
    ]
    assert sorted(rows) == [0] * 4 + [1] * 4 + [2] * 4


def test_a_causal_prompt_is_prefilled_in_one_pass(llama, monkeypatch):
    engine, steps = llama[0], []
    generator = engine._model

    class RecordingGenerator:
        def generate_batch(self, batch, callback, **options):
            return generator.generate_batch(
                batch, callback=lambda result: bool(steps.append(result.step)), **options
            )

    monkeypatch.setattr(engine, "_model", RecordingGenerator())
    assert len(engine.generate([PROMPT], Decoding(3, force_length=True), ignore_mark)[0]) == 3
    assert steps == [0, 1, 2]


def test_a_model_with_no_end_of_sequence_never_stops_early(llama):
    _, setup, path = llama
    engine = CTranslate2()
    engine.load(path, replace(setup, model=replace(setup.model, eos_ids=())))
    rows = engine.generate([PROMPT] * 32, Decoding(100, temperature=5.0), ignore_mark)
    assert any(setup.model.eos_ids[0] in row for row in rows)
    assert {len(row) for row in rows} == {100}


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True, "mlp_bias": True}),
        ("t5", {}),
        ("t5", {"feed_forward_proj": "gated-gelu"}),
    ],
)
def test_smoothing_changes_weights_but_no_output(tiny_model, model_type, overrides):
    model = load_source_model(tiny_model(model_type, **overrides))
    before, head = compute_source_logits(model), model.lm_head.weight.clone()
    smooth_by_peak(model, measure_peaks(model, [list(range(200, 240))]), strength=0.5)
    assert not model.lm_head.weight.allclose(head, rtol=0.1)
    np.testing.assert_allclose(compute_source_logits(model), before, atol=1e-3)


def test_smoothing_rescues_int8_from_an_outlier_channel(tiny_model, tmp_path):
    source = shutil.copytree(tiny_model(), tmp_path / "source")
    model = load_source_model(source)
    model.model.norm.weight[0] *= 200
    model.lm_head.weight[:, 0] /= 200
    model.save_pretrained(source)
    smoothed, setup = export_and_load(source, tmp_path / "smoothed", "int8")
    plain, _ = export_and_load(source, tmp_path / "plain", "int8", smoothing=0)
    assert compute_logit_error(smoothed, source) < compute_logit_error(plain, source) / 2
    assert "SmoothQuant 0.5" in CTranslate2.inspect(tmp_path / "smoothed", setup).scheme
    assert "SmoothQuant" not in CTranslate2.inspect(tmp_path / "plain", setup).scheme
    assert smoothed.settings()["compute_type"] == "int8_float32"


def test_no_pair_of_int8_weights_can_overflow_16_bits():
    from gensweep.engines.ctranslate2.quantizer import quantize_matrix

    weights = np.random.default_rng(0).normal(size=(500, 33)).astype(np.float32)
    weights[0], weights[1, 7], weights[2] = 0, 1000, 1
    quantized, scales = quantize_matrix(weights)
    pairs = np.pad(quantized, [(0, 0), (0, 1)]).astype(int).reshape(500, -1, 2)
    assert 255 * max(pairs.clip(min=0).sum(2).max(), -pairs.clip(max=0).sum(2).min()) < 2**15
    assert np.abs(quantized - weights * scales[:, None]).max() <= 0.5
    assert np.median(np.abs(quantized).max(1)) > 90  # 7-bit weights would give 63


def test_int8_is_accurate_where_stock_weights_saturate_without_vnni(tiny_model, tmp_path):
    """Adjacent channels are made equal, so each 16-bit sum has two products of one sign."""
    source = shutil.copytree(tiny_model(), tmp_path / "source")
    model = load_source_model(source)
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.zero_()
    for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
        weight.copy_(weight[:, ::2].sign().repeat_interleave(2, dim=1) / 8)
    model.save_pretrained(source)
    engine, _ = export_and_load(source, tmp_path / "int8", "int8", smoothing=0)
    assert compute_logit_error(engine, source) < 0.1


def test_an_artifact_from_the_stock_converter_is_inspected_and_run(tiny_model, llama, tmp_path):
    from ctranslate2.converters import TransformersConverter

    ours, setup, _ = llama
    TransformersConverter(str(tiny_model())).convert(str(tmp_path), force=True)
    mislabelled = CTranslate2.inspect(tmp_path, replace(setup, precision="int8"))
    assert (mislabelled.scheme, mislabelled.quantized_share) == ("fp32 weights", 0)
    theirs = CTranslate2()
    theirs.load(tmp_path, setup)
    call = [PROMPT], Decoding(8), ignore_mark
    assert theirs.generate(*call) == ours.generate(*call)


def test_running_imports_neither_torch_nor_transformers(llama):
    code = """
import pickle, sys
engine, path, setup, decoding = pickle.load(sys.stdin.buffer)
engine.load(path, setup)
engine.generate([[5, 6]], decoding, lambda row: None)
list(engine.forced_logits([5, 6], [7]))
print(*sys.modules)
"""
    job = pickle.dumps((CTranslate2(), llama[2], llama[1], Decoding(2)))
    modules = subprocess.check_output([sys.executable, "-c", code], input=job).decode().split()
    assert {"ctranslate2", "torch", "transformers"} & set(modules) == {"ctranslate2"}


def test_every_declared_architecture_is_known_to_the_converter():
    from ctranslate2.converters.transformers import _MODEL_LOADERS
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    assert {CONFIG_MAPPING_NAMES[model_type] for model_type in MODEL_TYPES} <= set(_MODEL_LOADERS)


def test_what_it_cannot_do_is_refused_with_the_reason(llama, tmp_path):
    _, setup, path = llama
    mamba = replace(setup, model=replace(setup.model, model_type="mamba"))
    assert "mamba" in get_unsupported_reason(CTranslate2, mamba)
    assert "0 to 1" in get_unsupported_reason(
        CTranslate2, replace(setup, options={"smoothing": "high"})
    )
    assert "forced length" in get_unsupported_reason(
        CTranslate2, setup, Decoding(4, True, num_beams=2)
    )
    with pytest.raises(UserError, match="cuda:99 is absent"):
        CTranslate2().load(path, replace(setup, device="cuda:99"))
    with pytest.raises(UserError, match=r"has no vocabulary\.json"):
        CTranslate2().load(tmp_path, setup)


@pytest.mark.parametrize("beams", [1, 4])
def test_a_batch_split_among_replicas_gives_the_same_rows(tiny_model, tmp_path, beams):
    whole, setup = export_and_load(tiny_model("t5"), tmp_path)
    prompts, decoding = [PROMPT[n:] for n in range(9)], Decoding(6, num_beams=beams)
    parts = CTranslate2.batch_parts(setup.model, decoding, len(prompts))
    split, marked = CTranslate2(), []
    split.load(tmp_path, replace(setup, threads=2, batch_parts=parts))
    rows = split.generate(prompts, decoding, marked.append)
    assert split._model.num_translators == split.settings()["replicas"] == 2
    assert rows == whole.generate(prompts, decoding, ignore_mark)
    assert [marked.count(n) for n in range(9)] == [len(row) * (beams == 1) for row in rows]
    assert CTranslate2.batch_parts(setup.model, Decoding(6, temperature=1.0), 9) == 1
