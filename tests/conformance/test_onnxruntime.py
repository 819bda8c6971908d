"""What only the onnxruntime engine can get wrong. test_engines.py has the rest."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest

from conformance_exports import make_setup
from conformance_models import make_prompts
from conformance_process import ignore_mark
from gensweep.core.errors import Unsupported, UserError
from gensweep.engines import get_unsupported_reason
from gensweep.engines.base import Calibration, Decoding
from gensweep.engines.onnxruntime.engine import CONFIG, MAX_BATCH, TARGET_GRAPH, OnnxRuntime
from gensweep.engines.torch.engine import Torch

pytestmark = pytest.mark.slow

PROMPTS = [[1, 5, 9, 33, 7, 0], [1, 44, 2], [1, 8, 8, 100, 200, 300, 4, 6, 90, 91, 92, 511]]
FORCED = Decoding(12, force_length=True)


def load_engine(path, setup, engine_class=OnnxRuntime):
    engine = engine_class()
    engine.load(path, setup)
    return engine


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    @functools.cache
    def export(source, precision="fp32", **options):
        target = tmp_path_factory.mktemp("onnx")
        OnnxRuntime.convert(source, target, make_setup(source, precision, options=options))
        return target

    return export


@pytest.mark.parametrize("role", ["plain", "target"])
def test_both_graphs_are_exact_on_mixed_lengths_and_skip_prompt_logits(tiny_model, artifact, role):
    source = tiny_model()
    engine = load_engine(artifact(source), make_setup(source, role=role))
    expected = load_engine(source, make_setup(source), Torch).generate(PROMPTS, FORCED, ignore_mark)
    assert engine.generate(PROMPTS, FORCED, ignore_mark) == expected
    session = engine.session(PROMPTS[2], 1)
    assert session.generator.get_output(session.output).shape == (1, 1, 512)
    assert len(list(artifact(source).glob("*.data"))) == 1


def test_gemma2_in_bf16_is_exact_and_rewinds_past_its_window(tiny_model, artifact, tmp_path):
    import torch

    source = tiny_model("gemma2", sliding_window=8)
    setup = make_setup(
        source, role="target", options={"attention": "eager"}
    )  # sdpa has no soft cap
    model = load_engine(source, setup, Torch).model
    torch.manual_seed(0)
    torch.nn.init.uniform_(model.model.norm.weight, 0, 0.3)
    model.bfloat16().save_pretrained(shutil.copytree(source, tmp_path / "bf16"))
    logits = []
    for engine in (
        load_engine(artifact(tmp_path / "bf16"), setup),
        load_engine(tmp_path / "bf16", setup, Torch),
    ):
        session = engine.session(PROMPTS[2], 16)
        whole_prompt = session.logits(len(PROMPTS[2])).copy()
        session.append(list(range(20, 30)))
        session.rewind(9)
        session.append([30, 31])
        logits.append(np.concatenate([whole_prompt, session.logits(2)]))
    np.testing.assert_allclose(*logits, atol=3e-4)


@pytest.mark.parametrize(
    ("precision", "options", "scheme"),
    [
        ("int8", {}, "int8 weights, block 64, int8 activations, smoothed channels"),
        (
            "int8",
            {"block_size": 64, "accuracy_level": 1, "smooth": False},
            "int8 weights, block 64, fp32 activations",
        ),
        (
            "int4",
            {"int8_layers": "output", "symmetric": False, "smooth": False},
            "82% int4 and 18% int8 weights, block 32 with zero points, int8 activations",
        ),
    ],
)
def test_options_reach_the_graph(tiny_model, artifact, precision, options, scheme):
    source = tiny_model(tie_word_embeddings=True)
    path, setup = artifact(source, precision, **options), make_setup(source, precision)
    exported = OnnxRuntime.inspect(path, setup)
    assert (exported.scheme, exported.quantized_share) == (scheme, 1)
    logits = load_engine(path, setup).session(PROMPTS[0], 1).logits()
    exact = load_engine(source, make_setup(source), Torch).session(PROMPTS[0], 1).logits()
    error = np.linalg.norm(logits - exact) / np.linalg.norm(exact)
    assert 1e-4 < error < (0.1 if precision == "int8" else 0.7)
    with pytest.raises(UserError, match=f"holds {precision}, not fp32"):
        OnnxRuntime.inspect(path, make_setup(source))


def export_tuned(source, target, min_top1, **options):
    calibration = Calibration(make_prompts(range(4, 12)), min_top1)
    setup = make_setup(source, "tuned", calibration=calibration, options=options)
    target.mkdir()
    return OnnxRuntime.convert(source, target, setup).scheme


def compute_top_logit_error(path, source):
    """The root mean square error of the source's top logits, after a prompt of no calibration."""
    exact, actual = (
        np.array([row.copy() for row in engine.forced_logits(PROMPTS[0], list(range(50, 90)))])
        for engine in (
            load_engine(source, make_setup(source), Torch),
            load_engine(path, make_setup(source)),
        )
    )
    return np.sqrt(np.square((actual - exact)[np.arange(40), exact.argmax(1)]).mean())


def test_tuned_has_as_much_int4_as_its_limit_allows(tiny_model, artifact, tmp_path):
    source, limits = tiny_model(intermediate_size=160), (0.9999, 0.8, 0.01)  # 2.5 blocks a row
    none, some, every = (export_tuned(source, tmp_path / str(n), n) for n in limits)
    assert none == "int8 weights, block 64, int8 activations, smoothed channels"
    assert "% int4" in some and "% int8" in some
    assert every.startswith("int4 weights, block 64 with zero points")
    errors = [compute_top_logit_error(tmp_path / str(limit), source) for limit in limits]
    assert errors == sorted(errors)
    assert errors[2] < 1.2 * compute_top_logit_error(artifact(source, "int4"), source)
    assert not [path for path in (tmp_path / "0.8").iterdir() if path.is_dir()]


def test_a_tuned_output_layer_gives_exact_top_logits(tiny_model, artifact, tmp_path, monkeypatch):
    from gensweep.engines import tuning

    monkeypatch.setattr(tuning, "select_matrices", lambda found, *_: [min(found, key=found.get)])
    source, path = tiny_model(), tmp_path / "tuned"
    scheme = export_tuned(source, path, 0.9)
    assert scheme.startswith("82% int8 and 18% int4") and scheme.endswith("from fp16 weights")
    int8_error = compute_top_logit_error(artifact(source, "int8"), source)
    assert compute_top_logit_error(path, source) < 1.2 * int8_error
    plain, target = (load_engine(path, make_setup(source, role=r)) for r in ("plain", "target"))
    alone = [plain.generate([prompt], FORCED, ignore_mark)[0][:2] for prompt in PROMPTS]
    assert [row[:2] for row in target.generate(PROMPTS, FORCED, ignore_mark)] == alone


@pytest.mark.parametrize(
    ("model_type", "options"),
    [("qwen2", {"symmetric": False, "block_size": 32}), ("qwen3", {"algorithm": "rtn"})],
)
def test_tuned_takes_other_architectures_and_options(
    tiny_model, artifact, tmp_path, model_type, options
):
    source, path = tiny_model(model_type, head_dim=64), tmp_path / "tuned"
    assert export_tuned(source, path, 0.01, **options).startswith("int4 weights")
    int4_error = compute_top_logit_error(artifact(source, "int4"), source)
    assert compute_top_logit_error(path, source) < 1.2 * int4_error


def test_smoothing_reduces_an_outlier_and_changes_no_logit(tiny_model):
    import torch

    from gensweep.engines.smoothing import smooth_by_rms

    source = tiny_model(tie_word_embeddings=True, mlp_bias=True)
    model = load_engine(source, make_setup(source, "bf16"), Torch).model.requires_grad_(False)
    model.model.norm.weight[7] = 64
    model.model.layers[0].mlp.up_proj.bias[3] = 64
    before = model(torch.tensor(PROMPTS[:1])).logits
    smooth_by_rms(model, PROMPTS[2])
    assert model.model.norm.weight[7] <= 16
    assert torch.equal(model(torch.tensor(PROMPTS[:1])).logits, before)


def test_a_bad_option_names_the_choices(tiny_model, artifact):
    with pytest.raises(UserError, match=r"options\.block_size cannot be 48.*32, 16, 64"):
        artifact(tiny_model(), "int8", block_size=48)


@pytest.mark.parametrize(
    "options", [{"algorithm": "k_quant"}, {"algorithm": "rtn", "symmetric": False}]
)
def test_zero_points_that_cannot_be_paired_are_refused(tiny_model, artifact, options):
    source = tiny_model(intermediate_size=96)
    with pytest.raises(Unsupported, match="96 weights; choose a smaller block_size than 32"):
        artifact(source, "int4", **options)
    path = artifact(source, "int4", block_size=16, **options)
    assert (
        "block 16 with zero points" in OnnxRuntime.inspect(path, make_setup(source, "int4")).scheme
    )


def test_a_users_pruned_artifact_is_refused_where_it_would_be_wrong(tiny_model, artifact, tmp_path):
    source = tiny_model()
    path = shutil.copytree(artifact(source), tmp_path / "own")
    (path / TARGET_GRAPH).unlink()
    engine = load_engine(path, make_setup(source))
    assert len(engine.generate(PROMPTS[:1], FORCED, ignore_mark)[0]) == 12
    with pytest.raises(Unsupported, match="prune_lm_head, which corrupts"):
        engine.generate(PROMPTS, FORCED, ignore_mark)
    with pytest.raises(Unsupported, match="prune_lm_head, so cannot verify"):
        load_engine(path, make_setup(source, role="target"))


def test_an_artifact_with_another_end_of_sequence_is_refused(tiny_model, artifact):
    setup = make_setup(tiny_model())
    with pytest.raises(UserError, match=f"{CONFIG} ends sequences at"):
        load_engine(
            artifact(tiny_model()), replace(setup, model=replace(setup.model, eos_ids=(7,)))
        )


def test_a_session_may_ask_for_more_tokens_than_the_context_has(tiny_model, artifact):
    engine = load_engine(artifact(tiny_model()), make_setup(tiny_model()))
    session = engine.session([5] * 250, 16)
    session.append([6] * 6)
    assert np.isfinite(session.logits()).all()


@pytest.mark.parametrize(
    ("settings", "spinning"),
    [({}, True), ({"role": "draft"}, True), ({"options": {"spinning": False}}, False)],
)
def test_threads_spin_but_stop_at_once_beside_another_model(
    tiny_model, artifact, settings, spinning
):
    engine = load_engine(artifact(tiny_model()), make_setup(tiny_model(), **settings))
    assert engine.settings()["spinning"] is spinning
    options = engine.overlay["model"]["decoder"]["session_options"]
    assert ("session.force_spinning_stop" in options) == ("role" in settings)


def test_absent_cuda_is_an_error(tiny_model, artifact):
    import onnxruntime_genai as og

    if og.is_cuda_available():
        pytest.skip("this build has CUDA")
    with pytest.raises(UserError, match="device cuda is absent"):
        load_engine(artifact(tiny_model()), make_setup(tiny_model(), device="cuda"))


def test_the_batch_limit_is_genais_own(tiny_model, artifact):
    setup = make_setup(tiny_model())
    engine = load_engine(artifact(tiny_model()), setup)
    assert get_unsupported_reason(OnnxRuntime, setup, FORCED, MAX_BATCH) is None
    assert len(engine.generate(PROMPTS[:1] * MAX_BATCH, FORCED, ignore_mark)) == MAX_BATCH
    assert "at most" in get_unsupported_reason(OnnxRuntime, setup, FORCED, MAX_BATCH + 1)
    with pytest.raises(RuntimeError, match="batch_size"):
        engine.generate(PROMPTS[:1] * (MAX_BATCH + 1), FORCED, ignore_mark)


def test_refusals(tiny_model):
    assert "GPT2LMHeadModel" in get_unsupported_reason(OnnxRuntime, make_setup(tiny_model("gpt2")))
    for setup, reason in [
        (make_setup(tiny_model(), "tuned", device="cuda"), "CPU kernels"),
        (make_setup(tiny_model("gemma2"), "tuned"), "llama, mistral"),
    ]:
        assert reason in get_unsupported_reason(OnnxRuntime, setup)
    penalized = Decoding(4, repetition_penalty=1.2)
    assert "padding" in get_unsupported_reason(OnnxRuntime, make_setup(tiny_model()), penalized, 2)
