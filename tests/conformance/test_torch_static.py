"""`decode: static` against transformers' `generate`, on the CPU and on any CUDA device."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest

from conformance_models import make_prompts
from conformance_process import ignore_mark, load_engine
from gensweep.core.errors import Unsupported
from gensweep.core.model_files import read_configs
from gensweep.engines import get_unsupported_reason
from gensweep.engines.base import Decoding, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.engines.torch.engine import Torch
from gensweep.worker.clock import time_call
from gensweep.worker.speculation.loop import Speculator

pytestmark = pytest.mark.slow

EOS_IDS = (70, 300, 419, 33, 101, 202)
MODELS = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0},
    "gpt2": {},
    "gpt_bigcode": {},
    "t5": {},
}
MIXED = make_prompts([9, 3, 20, 1, 14, 33])


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def load(tiny_model, device):
    @functools.cache
    def load_cached(model_type="llama", decode="static", **settings):
        source = tiny_model(model_type, **MODELS[model_type])
        info = replace(parse_model_info(*read_configs(source)), eos_ids=EOS_IDS)
        options = {"decode": decode} if decode == "static" else {"attention": "eager"}
        setup = Setup(info, "fp32", device=device, options=options, **settings)
        return load_engine("torch", source, setup)

    return load_cached


def generate(engine, prompts, decoding):
    return time_call(engine, prompts, decoding, EOS_IDS)["outputs"]


def test_buckets_hold_their_length_and_waste_under_a_half():
    from gensweep.engines.torch.static_cache import round_up_to_bucket

    buckets = {length: round_up_to_bucket(length, 16) for length in range(1, 257)}
    assert sorted(set(buckets.values())) == [16, 32, 48, 64, 96, 128, 192, 256]
    assert all(length <= bucket < max(32, 1.5 * length) + 1 for length, bucket in buckets.items())


@pytest.mark.parametrize("model_type", MODELS)
def test_mixed_batches_match_generate_through_changing_shapes(load, model_type):
    static, plain = load(model_type), load(model_type, "generate")
    cases = [
        (MIXED, Decoding(24)),
        (MIXED[:1], Decoding(1)),
        (make_prompts([130, 5]), Decoding(6, force_length=True)),
        (MIXED, Decoding(12, repetition_penalty=1.7)),
        (MIXED[::-1], Decoding(24)),
    ]
    for prompts, decoding in cases * 2:  # the second pass replays the graphs
        expected = [generate(plain, [prompt], decoding)[0] for prompt in prompts]
        assert generate(static, prompts, decoding) == expected


def test_it_stops_when_every_row_has_ended(load):
    engine = load()
    rows = engine.generate(MIXED[:4], Decoding(200), ignore_mark)
    lengths = [len(row) for row in generate(engine, MIXED[:4], Decoding(200))]
    assert len(set(lengths)) > 2
    assert len(rows[0]) == max(lengths) < 200


def test_a_prompt_may_fill_the_context_of_learned_positions(load):
    prompts, decoding = make_prompts([250]), Decoding(6, force_length=True)
    assert generate(load("gpt2"), prompts, decoding) == generate(
        load("gpt2", "generate"), prompts, decoding
    )


def test_a_repeated_shape_is_not_captured_again(load):
    engine, decoding = load(), Decoding(4, force_length=True)
    engine.release_memory()
    counts = []
    for length in (40, 5, 33, 7):
        generate(engine, make_prompts([length]), decoding)
        counts.append(engine.count_compilations())
    assert counts[0] < counts[1] == counts[2] == counts[3]


def test_sampling_follows_the_truncated_distribution_and_its_seed(load):
    from scipy import stats

    engine, prompt = load(), MIXED[0]
    decoding = Decoding(3, temperature=1.5, top_k=6, top_p=0.9, seed=3)
    first = engine.generate([prompt] * 2000, decoding, ignore_mark)
    assert engine.generate([prompt] * 2000, decoding, ignore_mark) == first
    assert engine.generate([prompt] * 2000, replace(decoding, seed=4), ignore_mark) != first
    context, rows = list(prompt), first
    for position in range(2):  # the prefill's draw, then a step's
        logits = load("llama", "generate").session(context, 1).logits()[0] / 1.5
        top = np.argsort(-logits)[:6]
        probabilities = np.exp(logits[top]) / np.exp(logits[top]).sum()
        kept = np.cumsum(probabilities) - probabilities < 0.9
        counts = [sum(row[position] == token for row in rows) for token in top[kept]]
        assert sum(counts) == len(rows)
        expected = probabilities[kept].astype(float) / probabilities[kept].astype(float).sum()
        assert stats.chisquare(counts, expected * len(rows)).pvalue > 1e-4
        context.append(int(top[0]))
        rows = [row for row in rows if row[position] == top[0]]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "t5"])
def test_rewinding_leaves_no_trace(load, model_type):
    rng, prompt = random.Random(0), MIXED[2]
    sessions = [
        load(model_type, way, role="target").session(prompt, 64) for way in ("static", "generate")
    ]
    for _ in range(12):
        tokens = [rng.randrange(3, 500) for _ in range(rng.randint(1, 4))]
        forgotten = rng.randint(0, len(tokens))
        logits = []
        for session in sessions:
            session.append(tokens)
            logits.append(session.logits(len(tokens)).copy())
            session.rewind(forgotten)
        np.testing.assert_allclose(*logits, atol=2e-3)


def test_speculation_gives_the_targets_output(load):
    target, decoding = load(role="target"), Decoding(40, force_length=True)
    speculator = Speculator(target, load(role="draft"), target.setup.model, 4, ngram=False)
    speculator.costs = replace(speculator.costs, verify_s=[1.0] * 5, draft_s=0.01)
    expected = generate(load("llama", "generate"), MIXED[:1], decoding)
    assert generate(speculator, MIXED[:1], decoding) == expected
    assert speculator.speculation_counts["accepted"] > 20


def test_compiled_layers_share_one_graph_and_match_generate(load):
    import torch

    graph_counts, decoding = torch._dynamo.utils.counters["stats"], Decoding(8, force_length=True)
    before = graph_counts["unique_graphs"]
    actual = [generate(load(compile=True), MIXED, decoding) for _ in range(2)]
    assert actual == [generate(load("llama", "generate"), MIXED, decoding)] * 2
    assert graph_counts["unique_graphs"] == before + 2  # the second is the output layer


@pytest.mark.parametrize("precision", ["int8", "int4", "fp8"])
def test_fused_quantized_weights_give_the_same_logits(tiny_model, tmp_path, device, precision):
    source = tiny_model()
    setup = Setup(parse_model_info(*read_configs(source)), precision, device=device)
    if device == "cpu" and precision != "int8":
        assert "only on CUDA" in get_unsupported_reason(Torch, setup)
        return
    assert Torch.export(source, tmp_path, setup).quantized_share == 1
    plain, static = (
        np.array([row.copy() for row in engine.forced_logits(MIXED[0], MIXED[1])])
        for engine in (
            load_engine("torch", tmp_path, replace(setup, options={"decode": way}))
            for way in ("generate", "static")
        )
    )
    tolerance = {"cpu": 1e-4, "cuda": 0.15 if precision == "fp8" else 0.05}[device]
    assert np.linalg.norm(static - plain) < tolerance * np.linalg.norm(plain)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "int8", "int4", "fp8"])
def test_compiled_16_bit_steps_give_the_same_logits(tiny_model, tmp_path, precision):
    source = tiny_model()
    setup = Setup(parse_model_info(*read_configs(source)), precision, device="cuda")
    Torch.export(source, tmp_path, setup)
    expected, actual = (
        np.array([row.copy() for row in engine.forced_logits(MIXED[0], MIXED[1])])
        for engine in (
            load_engine("torch", tmp_path, setup),
            load_engine(
                "torch", tmp_path, replace(setup, compile=True, options={"decode": "static"})
            ),
        )
    )
    tolerance = 0.15 if precision == "fp8" else 0.05
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_fp8_layers_scale_each_token_and_each_output_feature(device):
    import torch
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    from gensweep.engines.torch.static_fp8 import Float8Linear, replace_fp8_linears

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32, dtype=torch.bfloat16))
    model.requires_grad_(False)[0].weight.mul_(torch.logspace(-3, 3, 32)[:, None])
    inputs = torch.randn(2, 3, 64) * torch.tensor([0, 1e-3, 1, 10, 1e3, 1e5]).view(2, 3, 1)
    inputs = inputs.to(device, torch.bfloat16)
    expected = model.to(device)(inputs).float()
    activations = QuantizeTensorToFloat8Kwargs(granularity=PerRow())
    weight = Float8Tensor.from_hp(
        model[0].weight, granularity=PerRow(), act_quant_kwargs=activations
    )
    model[0].weight = torch.nn.Parameter(weight, requires_grad=False)
    replace_fp8_linears(model)
    assert type(model[0]) is Float8Linear
    errors = model(inputs) - expected
    assert (errors.norm(dim=-1) < 0.1 * expected.norm(dim=-1)).all()
    assert (errors / expected)[1].abs().median() < 0.1


def test_the_snippet_decodes_statically(load, tiny_model):
    source = tiny_model()
    engine = load("llama", "generate")
    names = {"ids": MIXED[0]}
    snippet = Torch.snippet(source, load().setup)
    exec(snippet, names)
    assert "wrap_static" in snippet
    assert [names["new_ids"]] == generate(engine, MIXED[:1], Decoding(32))


def test_what_it_cannot_decode_is_refused(tiny_model, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaModel

    source = tiny_model()
    setup = Setup(parse_model_info(*read_configs(source)), "fp32", options={"decode": "static"})
    assert "no beam search" in get_unsupported_reason(Torch, setup, Decoding(4, num_beams=2))
    assert "'static'" in get_unsupported_reason(Torch, replace(setup, options={"decode": "statik"}))
    forward = LlamaModel.forward

    def ignore_padding(self, attention_mask=None, **arguments):
        return forward(self, **arguments)

    monkeypatch.setattr(LlamaModel, "forward", ignore_padding)
    with pytest.raises(Unsupported, match="its logits differ"):
        load_engine("torch", source, setup)
