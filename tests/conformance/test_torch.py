"""What only the torch engine can get wrong. test_engines.py has the rest."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from conformance_exports import make_setup
from conformance_process import ignore_mark
from gensweep.core.errors import Unsupported, UserError
from gensweep.core.model_files import read_configs
from gensweep.engines import get_unsupported_reason
from gensweep.engines.base import Decoding, Engine
from gensweep.engines.torch.engine import Torch

pytestmark = pytest.mark.slow

PROMPTS = [[1, 5, 9, 33, 7, 0], [1, 44, 3], [1, 8, 8, 100, 200, 300, 511, 4, 6, 90, 91, 92]]
FORCED = Decoding(12, force_length=True)
WINDOWED = {"sliding_window": 8, "tie_word_embeddings": False}


def load_engine(path, setup):
    engine = Torch()
    engine.load(path, setup)
    return engine


def generate_each(engine, decoding=FORCED):
    return [engine.generate([prompt], decoding, ignore_mark)[0] for prompt in PROMPTS]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "gpt_bigcode", "t5"])
@pytest.mark.parametrize("precision", ["int8_dynamic", "int8"])
def test_every_layer_is_quantized_and_stays_close(tiny_model, tmp_path, kind, precision):
    source = tiny_model(kind)
    setup = make_setup(source, precision)
    exported = Torch.export(source, tmp_path, setup)
    assert exported.quantized_share == 1
    assert Torch.inspect(tmp_path, setup) == exported
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}
    engine = load_engine(tmp_path, setup)
    logits = engine.session(PROMPTS[0], 1).logits()
    exact = load_engine(source, make_setup(source)).session(PROMPTS[0], 1).logits()
    assert 1e-4 < np.linalg.norm(logits - exact) / np.linalg.norm(exact) < 0.25
    names = {"ids": PROMPTS[0]}
    exec(Torch.snippet(tmp_path, setup), names)
    assert [names["new_ids"]] == engine.generate(PROMPTS[:1], Decoding(32), ignore_mark)


def test_int8_dynamic_selects_kernels_where_torch_has_no_default(tiny_model, tmp_path, monkeypatch):
    import torch

    source, default, read_engine = tiny_model(), torch._C._get_qengine(), torch._C._get_qengine
    setup = make_setup(source, "int8_dynamic")
    # As on macOS, where the default engine is 0, which means none.
    monkeypatch.setattr(
        torch._C, "_get_qengine", lambda: read_engine() * (read_engine() != default)
    )
    try:
        Torch.export(source, tmp_path, setup)
        engine = load_engine(tmp_path, setup)
        assert engine.settings()["quantized_kernels"] == "qnnpack"
        logits = engine.session(PROMPTS[0], 1).logits()
    finally:
        torch._C._set_qengine(default)
    exact = load_engine(source, make_setup(source)).session(PROMPTS[0], 1).logits()
    assert np.linalg.norm(logits - exact) < 0.25 * np.linalg.norm(exact)


def test_int8_decoder_dynamic_excludes_the_encoder(tiny_model, tmp_path):
    import torch

    source = tiny_model("t5")
    setup = make_setup(source, "int8_decoder_dynamic")
    attention, feed_forward, output = 4 * 128 * 128, 2 * 128 * 256, 128 * 512
    encoder, decoder = 2 * (attention + feed_forward), 2 * (2 * attention + feed_forward) + output
    share = Torch.export(source, tmp_path, setup).quantized_share
    assert share == pytest.approx(decoder / (encoder + decoder))
    states = [
        engine.model.get_encoder()(torch.tensor(PROMPTS[:1]))[0]
        for engine in (load_engine(tmp_path, setup), load_engine(source, make_setup(source)))
    ]
    torch.testing.assert_close(*states)


@pytest.mark.parametrize("kind", ["gemma2", "gpt2", "gpt_bigcode"])
def test_padding_changes_nothing(tiny_model, kind):
    source = tiny_model(kind, **(WINDOWED if kind == "gemma2" else {}))
    engine = load_engine(source, make_setup(source))
    assert engine.generate(PROMPTS, FORCED, ignore_mark) == generate_each(engine)


def test_the_repetition_penalty_ignores_the_pad_id(tiny_model):
    source = tiny_model()
    setup, decoding = make_setup(source), replace(FORCED, repetition_penalty=5.0)
    expected = generate_each(load_engine(source, setup), decoding)
    setup = replace(setup, model=replace(setup.model, pad_id=expected[1][0]))
    assert load_engine(source, setup).generate(PROMPTS, decoding, ignore_mark) == expected


def test_a_session_rewinds_past_a_sliding_window(tiny_model):
    import torch

    source = tiny_model("gemma2", **WINDOWED)
    engine = load_engine(source, make_setup(source, role="target"))
    with torch.no_grad():
        expected = engine.model(torch.tensor([[*PROMPTS[2], 20, 30, 31]])).logits[0].numpy()
    session = engine.session(PROMPTS[2], 16)
    np.testing.assert_allclose(session.logits(3), expected[-6:-3], atol=1e-4)
    for token in range(20, 30):
        session.append([token])
    session.rewind(9)
    session.append([30, 31])
    np.testing.assert_allclose(session.logits(2), expected[-2:], atol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_assisted_generation_marks_whole_steps_and_keeps_no_state(tiny_model, kind):
    source = tiny_model(kind, **(WINDOWED if kind == "gemma2" else {}))
    engine = load_engine(source, make_setup(source))
    expected = engine.generate(PROMPTS[2:], FORCED, ignore_mark)
    engine.assist(load_engine(source, make_setup(source)), max_draft=2)

    def count_steps():
        counts = []
        assert (
            engine.generate(PROMPTS[2:], FORCED, lambda tokens: counts.append(tokens)) == expected
        )
        return counts

    first = count_steps()
    assert sum(first) == 12
    assert 1 < max(first) <= 3
    assert count_steps() == first
    with pytest.raises(Unsupported, match="one prompt"):
        engine.generate(PROMPTS, FORCED, ignore_mark)
    with pytest.raises(Unsupported, match="torch engine"):
        engine.assist(Engine(), max_draft=2)


def test_compiling_traces_once_and_forgets_a_longer_cache(tiny_model, monkeypatch):
    import torch

    graphs, real_compile = [], torch.compile

    def backend(graph, inputs):  # traces for real, but skips a minute of generating code
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda call, **_: real_compile(call, backend=backend))
    source = tiny_model()
    engine = load_engine(source, make_setup(source, compile=True))
    engine.generate([[5] * 200], Decoding(1), ignore_mark)
    assert generate_each(engine) == generate_each(load_engine(source, make_setup(source)))
    assert len(graphs) == 1
    cache = engine.caches[1, 128]
    address, compilation_count = cache.layers[0].keys.data_ptr(), engine.count_compilations()
    generate_each(engine)
    assert engine.caches[1, 128].layers[0].keys.data_ptr() == address
    assert engine.count_compilations() == compilation_count


def test_no_kernel_from_the_hub_is_used(tiny_model, monkeypatch):
    source = tiny_model()
    assert not load_engine(source, make_setup(source)).model.use_kernels
    monkeypatch.delenv("USE_HUB_KERNELS")  # conftest.py sets it, as jobs and workers do
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda *_, **__: 1 / 0)
    exec(Torch.snippet(source, make_setup(source)), {"ids": [5, 6]})
    with pytest.raises(ZeroDivisionError):
        load_engine(source, make_setup(source))


def test_weights_that_need_no_conversion_are_not_copied(tiny_model, tmp_path):
    exported = Torch.export(tiny_model(), tmp_path, make_setup(tiny_model()))
    assert exported.scheme == "fp32 weights and activations"
    assert list(tmp_path.iterdir()) == []


def test_an_artifact_cannot_run_under_another_precisions_name(tiny_model, tmp_path):
    source = tiny_model()
    Torch.export(source, tmp_path, make_setup(source, "int8_dynamic"))
    for check in (Torch.inspect, load_engine):
        for precision in ("fp32", "int8"):
            with pytest.raises(UserError, match=f"holds int8_dynamic, not {precision}"):
                check(tmp_path, make_setup(source, precision))
        with pytest.raises(UserError, match="holds float weights, not int8"):
            check(source, make_setup(source, "int8"))
    assert Torch.inspect(source, make_setup(source, "bf16")).scheme == "fp32 weights, run in bf16"
    assert load_engine(source, make_setup(source, "bf16")).settings()["dtype"] == "bfloat16"


@pytest.mark.parametrize("precision", ["bf16", "int8_dynamic", "int8"])
@pytest.mark.parametrize(
    "edit", [{"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"vocab_size": 600}]
)
def test_weights_must_fit_the_config(tiny_model, tmp_path, precision, edit):
    setup = make_setup(tiny_model(), precision)
    Torch.export(tiny_model(), tmp_path, setup)
    (tmp_path / "config.json").write_text(json.dumps(read_configs(tmp_path)[0] | edit))
    with pytest.raises(UserError, match=r"does not fit its config\.json"):
        load_engine(tmp_path, setup)


def test_an_export_that_reloads_differently_fails(tiny_model, tmp_path, monkeypatch):
    from gensweep.engines.torch import quantized

    def corrupt_tensors(tensors, *rest, save=quantized.save_file):
        save(tensors | {"lm_head.scales": tensors["lm_head.scales"] * 1.01}, *rest)

    monkeypatch.setattr(quantized, "save_file", corrupt_tensors)
    with pytest.raises(RuntimeError, match="other logits"):
        Torch.export(tiny_model(), tmp_path, make_setup(tiny_model(), "int8_dynamic"))


def test_pickled_weights_need_permission(tiny_model, tmp_path):
    import torch

    setup = make_setup(tiny_model())
    original = load_engine(tiny_model(), setup)
    shutil.copy(tiny_model() / "config.json", tmp_path)
    torch.save(original.model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="allow_pickle"):
        load_engine(tmp_path, setup)
    allowed = replace(setup, model=replace(setup.model, allow_pickle=True))
    assert generate_each(load_engine(tmp_path, allowed)) == generate_each(original)


OWN_MODEL = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.mark.parametrize("precision", ["bf16", "int8_dynamic"])
def test_a_models_own_code_needs_permission(tiny_model, tmp_path, monkeypatch, precision):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", tmp_path / "modules")
    monkeypatch.syspath_prepend(tmp_path)
    source, target = shutil.copytree(tiny_model(), tmp_path / "source"), tmp_path / "target"
    (source / "own.py").write_text(OWN_MODEL)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = read_configs(source)[0] | {"model_type": "own", "auto_map": classes}
    (source / "config.json").write_text(json.dumps(config))
    target.mkdir()
    setup = make_setup(source, precision)
    with pytest.raises(UserError, match="set trust_remote_code: true"):
        Torch.export(source, target, setup)
    trusted = replace(setup, model=replace(setup.model, trust_remote_code=True))
    Torch.export(source, target, trusted)
    assert type(load_engine(target, trusted).model).__name__ == "OwnModel"


@pytest.mark.parametrize("device", ["cuda:99", "mps:99"])
def test_an_absent_device_is_an_error(tiny_model, device):
    with pytest.raises(UserError, match=f"device {device} is absent"):
        load_engine(tiny_model(), make_setup(tiny_model(), device=device))


@pytest.mark.parametrize(
    ("precision", "settings", "beams", "reason"),
    [
        ("int4", {}, 1, "only on CUDA"),
        ("int8_dynamic", {"device": "cuda"}, 1, "only on the CPU"),
        ("int8_decoder_dynamic", {}, 1, "encoder-decoder"),
        ("fp32", {"compile": True}, 4, "beam search"),
    ],
)
def test_refusals(tiny_model, precision, settings, beams, reason):
    setup = make_setup(tiny_model(), precision, **settings)
    assert reason in get_unsupported_reason(Torch, setup, Decoding(4, num_beams=beams))
