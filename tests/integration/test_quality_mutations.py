"""The seeded mutation suite. `pytest -s` prints the detection table of docs/method.md."""

import pytest

import mutations
import tiny_models
from gensweep.config.sweep import Quality

pytestmark = pytest.mark.slow

FAULTS = mutations.build_faults(tiny_models.EOS)
FAULT_SEEDS, SOUND_SEEDS = range(2), range(5)


@pytest.fixture(scope="module")
def laboratory(tiny_model, tmp_path_factory):
    import torch

    torch.set_num_threads(1)
    # This spread of weights gives an entropy of about 2 nats, like a small trained model's.
    source = tiny_model(initializer_range=0.35)
    return mutations.Laboratory(source, tmp_path_factory.mktemp("adapter"))


@pytest.mark.parametrize("kind", FAULTS)
def test_no_planted_fault_passes(laboratory, kind):
    findings = {
        (strength, seed): laboratory.judge(mutation, seed).finding
        for strength, mutation in FAULTS[kind].items()
        for seed in FAULT_SEEDS
    }
    print(f"\n| {kind} | {findings} |")
    assert {outcome for outcome, _ in findings.values()} == {"fail"}, findings


def test_sound_variants_pass(laboratory):
    findings = {
        (name, seed): laboratory.judge(mutation, seed).finding
        for name, mutation in mutations.SOUND.items()
        for seed in SOUND_SEEDS
    }
    others = {case: finding for case, finding in findings.items() if finding[0] != "pass"}
    print(f"\n{len(findings) - len(others)} of {len(findings)} sound variants pass; {others}")
    assert len(others) <= 0.05 * len(findings), others
    assert "fail" not in {outcome for outcome, _ in others.values()}


def test_balanced_admits_noise_like_a_good_4_bit_models_and_no_garbage(laboratory):
    noisy, balanced = mutations.Mutation(logits=mutations.add_noise(0.2)), Quality(level="balanced")
    assert laboratory.judge(noisy).finding[0] == "fail"
    assessment = laboratory.judge(noisy, gate=balanced)
    assert assessment.finding[0] == "pass", assessment.columns
    garbage = FAULTS["garbage on 1 prompt in N"][16]
    assert laboratory.judge(garbage, gate=balanced).finding[0] == "fail"
