"""An export that differs from its source is refused, at any precision, and a sound one is not."""

import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

import tiny_models
from conformance_exports import export_model, make_setup
from conformance_models import make_prompts
from conformance_process import ignore_mark, load_engine
from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.engines import BUILT_IN
from gensweep.engines.base import Decoding
from gensweep.engines.converted import LengthLimit, read_length_limit
from gensweep.engines.ctranslate2 import exporter
from gensweep.engines.ctranslate2.engine import CTranslate2
from gensweep.engines.onnxruntime.engine import OnnxRuntime

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize("name", BUILT_IN)
def test_unmatched_weights_are_not_replaced_by_random_ones(tiny_model, tmp_path, name):
    source = shutil.copytree(tiny_model(), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    renamed = {f"_orig_mod.{key}": weight for key, weight in weights.items()}
    save_file(renamed, source / "model.safetensors", {"format": "pt"})
    with pytest.raises((UserError, EngineFailure), match=r"config\.json: 21 missing weights"):
        export_model(name, source, tmp_path, make_setup(source))
        load_engine(name, source, make_setup(source))  # torch has nothing to export


def test_a_lost_window_limits_the_length_of_a_quantized_artifact(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_set_sliding_windows", lambda *_: None)
    source = tiny_model("phi3", sliding_window=100)
    setup = make_setup(source, "int8")
    CTranslate2.export(source, tmp_path, setup)
    assert read_length_limit(tmp_path) == LengthLimit(100, "sliding_window")
    engine, prompts = load_engine("ctranslate2", tmp_path, setup), make_prompts([5, 96])
    assert len(engine.generate(prompts, Decoding(4, force_length=True), ignore_mark)[1]) == 4
    with pytest.raises(Unsupported, match=r"sliding_window of 100 tokens.* 96 \+ 5"):
        engine.generate(prompts, Decoding(5), ignore_mark)
    assert load_engine("ctranslate2", tmp_path, replace(setup, role="draft")).length_limit is None


def test_lost_rope_scaling_is_unsupported(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_set_yarn", lambda *_: None)
    config = {"rope_parameters": YARN | {"rope_theta": 1e6}, "max_position_embeddings": 131072}
    source = tiny_models.build_model(tmp_path / "source", "qwen3", **config)
    with pytest.raises(Unsupported, match="does not carry over every setting of this qwen3"):
        CTranslate2.export(source, tmp_path, make_setup(source, "int8"))


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_an_artifact_with_other_weights_is_unsupported(tiny_model, tmp_path, precision):
    source = tiny_model()

    class WrongWeights(OnnxRuntime):
        @classmethod
        def convert(cls, path, target, setup):
            return super().convert(tiny_model(seed=1) if path == source else path, target, setup)

    with pytest.raises(Unsupported, match=f"{precision} export gives other logits"):
        WrongWeights.export(source, tmp_path, make_setup(source, precision))


@pytest.mark.parametrize(
    ("error", "precisions", "expected", "message"),
    [
        (KeyError("rope_type"), ["fp32", "int4"], Unsupported, "settings in its config.json; the"),
        (NotImplementedError("No ALiBi."), ["fp32", "int4"], Unsupported, "model: No ALiBi"),
        (ValueError("odd rows"), ["int4"], EngineFailure, "architecture to fp32: odd rows"),
    ],
)
def test_an_exporters_exception_is_logged_and_not_the_message(
    tiny_model, tmp_path, caplog, error, precisions, expected, message
):
    class Failing(OnnxRuntime):
        @classmethod
        def convert(cls, source, target, setup):
            if setup.precision in precisions:
                raise error
            return super().convert(source, target, setup)

    with pytest.raises(expected, match=f"^ONNX Runtime GenAI cannot convert this llama.*{message}"):
        Failing.export(tiny_model(), tmp_path, make_setup(tiny_model(), "int4"))
    assert f"{type(error).__name__}: {error}" in caplog.text


def test_the_probe_model_of_a_large_model_is_small_and_has_each_kind_of_layer(tmp_path):
    from transformers import AutoConfig

    from gensweep.engines.probe_model import write_probe_model

    sizes = {"hidden_size": 5376, "num_attention_heads": 32, "num_key_value_heads": 16}
    config = AutoConfig.for_model("gemma3_text", **sizes, head_dim=128, num_hidden_layers=62)
    config.save_pretrained(tmp_path)
    model, _ = write_probe_model(tmp_path, make_setup(tmp_path).model, tmp_path / "probe", False)
    assert model.num_parameters() < 10**7
    assert model.config.layer_types == ["sliding_attention"] * 5 + ["full_attention"]
    assert (model.config.head_dim, model.config.sliding_window) == (128, 32)
    assert model.config.rope_parameters == config.rope_parameters
