"""The rounding, the estimates and the search behind `precision: tuned`."""

from types import SimpleNamespace

import pytest
import torch

from gensweep.engines import gptq, tuning


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_gptq_beats_rounding_to_nearest_on_unseen_inputs():
    weights, mixing = torch.randn(40, 100), torch.randn(20, 100)  # 100 is no multiple of 32
    fitted, unseen = torch.randn(2, 300, 20) @ mixing
    fitted[0] *= 10_000  # as a first token's

    def measure_error(inputs):
        matrix = gptq.quantize_int4(weights, inputs, 32)
        assert matrix.codes.max() == 15
        return (unseen @ (matrix.dequantize() - weights).T).square().sum()

    assert measure_error(fitted) < measure_error(torch.eye(100)) / 3


def test_zero_weights_and_inputs_stay_zero():
    matrix = gptq.quantize_int4(torch.zeros(4, 32), torch.zeros(3, 32), 16)
    assert not matrix.dequantize().any()


@pytest.mark.parametrize("noise", [0.03, 0.1, 0.3])
def test_the_disagreement_estimate_matches_the_count(noise):
    exact = 4 * torch.randn(100_000, 10)
    actual = exact + noise * torch.randn_like(exact)
    counted = (exact.argmax(1) != actual.argmax(1)).float().mean().item()
    estimate = tuning.estimate_disagreement(exact, actual).mean().item()
    assert estimate == pytest.approx(counted, rel=0.12)


@pytest.mark.parametrize(("natural_length", "expected_length"), [(20, 20), (2, 48)])
def test_outputs_end_at_eos_unless_they_are_too_short(natural_length, expected_length):
    def generate(prompts, decoding, mark):
        row = [5] * decoding.max_new_tokens
        row[natural_length - 1] = 5 if decoding.force_length else 2
        return [row] * len(prompts)

    engine, model = SimpleNamespace(generate=generate), SimpleNamespace(context=99, eos_ids=(2,))
    completions = tuning.generate_completions(engine, [[7, 8]] * 32, model)
    assert [len(one.output) for one in completions] == [expected_length] * 32


@pytest.mark.slow
def test_sensitivities_predict_the_kl_divergence_of_each_matrix(tiny_model):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_model()).requires_grad_(False)
    first, last = model.model.layers
    layers = {
        "packed": [first.mlp.gate_proj, first.mlp.up_proj],
        "single": [last.self_attn.o_proj],
    }
    rows = torch.randint(3, 512, (32, 24)).tolist()
    completions = [tuning.Completion(row[:2], row[2:]) for row in rows]
    matrices = tuning.quantize_layers(model, layers, completions, 32)
    sensitivities, logits = tuning.measure_sensitivities(model, layers, matrices, completions)
    exact = torch.cat(logits).log_softmax(1)
    for name, group in layers.items():
        saved = [layer.weight.data for layer in group]
        for layer, weight in zip(group, matrices[name].dequantize().chunk(len(group)), strict=True):
            layer.weight.data = weight
        actual = model(torch.tensor(rows)).logits[:, 1:-1].flatten(0, 1).log_softmax(1)
        kl = float((exact.exp() * (exact - actual)).sum())
        assert sensitivities[name] / 2 == pytest.approx(kl, rel=0.3)
        for layer, weight in zip(group, saved, strict=True):
            layer.weight.data = weight


@pytest.mark.parametrize(
    ("int8_error", "slope", "counts"),
    [(0.3, 0.001, range(30, 38)), (0.3, 0.0001, [100]), (0.9, 0.001, [1]), (1.1, 0.001, [0])],
)
def test_the_search_selects_the_least_sensitive_matrices_that_pass(int8_error, slope, counts):
    sensitivities, trials = {f"m{index}": index for index in reversed(range(100))}, []

    def measure(names):
        trials.append(names)
        total = slope * sum(map(sensitivities.get, names))
        return int8_error + total + total**2 / 20

    selected = tuning.select_matrices(sensitivities, dict.fromkeys(sensitivities, 1), measure)
    assert len(selected) in counts
    assert selected == [f"m{index}" for index in range(len(selected))]
    assert not selected or (selected in trials and measure(selected) <= 1)
    assert len(trials) <= 6
