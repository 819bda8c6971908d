"""A refresh gives the logits of a sweep's export of the new adapter, whatever came before it."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest

import engine_environments
import tiny_models
from conformance_models import make_prompts
from conformance_process import load_engine
from gensweep.core.errors import Unsupported
from gensweep.engines import load_engine_class
from gensweep.engines.base import TUNED, Calibration, Setup
from gensweep.worker.service import Service
from model_preparation import load_model, resolve_model

pytestmark = pytest.mark.slow

PROMPT, CONTINUATION = make_prompts([9, 6])
ADAPTERS = {  # by name: the target modules
    "first": ["q_proj", "v_proj"],
    "second": ["q_proj", "v_proj"],
    "other_layers": ["down_proj"],
    "head": ["lm_head"],
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """By adapter name, the `Source` that a sweep prepares."""
    import torch
    from peft import LoraConfig, get_peft_model

    torch.set_num_threads(1)
    directory = tmp_path_factory.mktemp("refresh")
    base = tiny_models.build_model(directory / "base", tie_word_embeddings=True)

    @functools.cache
    def prepare_source(name):
        torch.manual_seed(list(ADAPTERS).index(name))
        config = LoraConfig(target_modules=ADAPTERS[name], init_lora_weights=False)
        model = get_peft_model(load_model(base), config)
        model.save_pretrained(directory / name, save_embedding_layers=False)
        return resolve_model(directory, str(base), adapter=str(directory / name))

    return prepare_source


def export_source(name, source, target, setup):
    target.mkdir()
    engine = load_engine_class(name)
    getattr(engine, "convert", engine.export)(source.directory, target, setup)
    return target if any(target.iterdir()) else source.directory


def compute_logits(engine):
    return np.array([row.copy() for row in engine.forced_logits(PROMPT, CONTINUATION)])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8_dynamic"])
def test_torch_swaps_merged_weights_in_place(sources, precision, tmp_path):
    setup = Setup(sources("first").info, precision)
    path = export_source("torch", sources("first"), tmp_path / "shipped", setup)
    engine = load_engine("torch", path, setup)
    model, before = engine.model, compute_logits(engine)
    for name in ("other_layers", "second"):
        source = sources(name)
        assert engine.swap_adapter(source.without_adapter, source.adapter)
        exported = load_engine(
            "torch", export_source("torch", source, tmp_path / name, setup), setup
        )
        np.testing.assert_allclose(compute_logits(engine), compute_logits(exported), atol=1e-5)
        assert abs(compute_logits(engine) - before).max() > 0.1
    assert engine.model is model
    np.testing.assert_array_equal(compute_logits(load_engine("torch", path, setup)), before)


def test_torch_does_not_swap_a_head_into_a_tied_embedding(sources):
    source, head = sources("first"), sources("head")
    engine = load_engine("torch", source.directory, Setup(source.info, "fp32"))
    before = compute_logits(engine)
    assert not engine.swap_adapter(head.without_adapter, head.adapter)
    np.testing.assert_array_equal(compute_logits(engine), before)


def test_an_unmerged_adapter_replaces_the_last_one(sources):
    first = sources("first")
    setup = Setup(first.info, "fp32")
    engine = load_engine("torch", first.without_adapter, replace(setup, adapter=str(first.adapter)))
    for name, is_in_place in (("second", True), ("other_layers", False), ("first", False)):
        source, model = sources(name), engine.model
        assert engine.swap_adapter(source.without_adapter, source.adapter)
        assert (engine.model is model) == is_in_place
        merged = load_engine("torch", source.directory, setup)
        np.testing.assert_allclose(compute_logits(engine), compute_logits(merged), atol=1e-3)


def test_an_adapter_of_another_model_changes_nothing(sources, tiny_model):
    source, service = sources("first"), Service()
    service.engine = load_engine("torch", source.directory, Setup(source.info, "fp32"))
    before = compute_logits(service.engine)
    with pytest.raises(Unsupported, match="was not trained on this model"):
        service.swap_adapter(str(tiny_model("gpt2")), str(source.adapter))
    np.testing.assert_array_equal(compute_logits(service.engine), before)


def reexport_source(name, source, previous, directory, setup):
    """The two requests of `Refresher`."""
    merged, target = directory / "merged", directory / "refreshed"
    for path in (merged, target):
        shutil.rmtree(path, ignore_errors=True)
    target.mkdir()
    data = vars(setup) | {"model": vars(setup.model), "calibration": None}
    Service().merge_adapter(source.without_adapter, source.adapter, source.directory, merged, data)
    Service().reexport(name, merged, target, previous, data)
    return load_engine(name, target, setup)


@pytest.mark.parametrize(
    ("name", "precision", "options"),
    [
        ("torch", "int8", {}),
        ("ctranslate2", "int8", {"smoothing": 0}),
        ("onnxruntime", "int8", {}),
        ("llamacpp", "q8_0", {}),
    ],
)
def test_a_reexport_equals_an_export(sources, name, precision, options, tmp_path):
    engine_environments.make_importable(name)
    setup = Setup(sources("first").info, precision, options=options)
    first, second = (
        export_source(name, sources(one), tmp_path / one, setup) for one in ("first", "second")
    )
    actual = compute_logits(reexport_source(name, sources("second"), first, tmp_path, setup))
    np.testing.assert_allclose(actual, compute_logits(load_engine(name, second, setup)), atol=1e-5)
    assert abs(actual - compute_logits(load_engine(name, first, setup))).max() > 0.1


@pytest.mark.parametrize(("name", "precision"), [("ctranslate2", "int8"), ("onnxruntime", TUNED)])
def test_a_reexport_reuses_the_calibration(sources, name, precision, tmp_path, monkeypatch):
    engine_environments.make_importable(name)
    calibration = Calibration(make_prompts([9, 20, 14, 6]), min_top1=0.5)
    setup = Setup(sources("first").info, precision, calibration=calibration)
    first = export_source(name, sources("first"), tmp_path / "first", setup)
    exported = compute_logits(load_engine(name, first, setup))
    monkeypatch.setattr("gensweep.engines.ctranslate2.exporter.measure_peaks", None)
    monkeypatch.setattr("gensweep.engines.tuning.select_matrices", None)
    actual = compute_logits(reexport_source(name, sources("first"), first, tmp_path, setup))
    np.testing.assert_allclose(actual, exported, atol=1e-5)

    actual = compute_logits(reexport_source(name, sources("second"), first, tmp_path, setup))
    expected = compute_logits(
        load_engine("torch", sources("second").directory, Setup(setup.model, "fp32"))
    )
    assert abs(actual - expected).mean() < abs(exported - expected).mean() / 2
