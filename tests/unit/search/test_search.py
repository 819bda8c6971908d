"""The search over a fake `run_sweep` and a fake clock, through `Tuner` and the files it writes."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from fake_sweeps import STARTUP_S, FakeSweeps
from gensweep.config import candidates
from gensweep.config.load import load_config, validate_flags
from gensweep.core.errors import UserError
from gensweep.core.machine import get_machine
from gensweep.search import sweeps, tune
from gensweep.search.state import Stage

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 512,
    "eos_token_id": 2,
    "max_position_embeddings": 4096,
}
SOURCE = {"engine": "torch", "precision": "fp32"}
DIRECTORY = Path("results", "tune")
UNLIMITED_S = 100_000
FIRST = "onnxruntime_int8"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "small"):
        Path(name).mkdir()
        Path(name, "config.json").write_text(json.dumps(LLAMA))
        save_file({"weight": np.zeros((100, 100), np.float32)}, f"{name}/model.safetensors")
    Path("prompts.txt").write_text("".join(f"Prompt {number}\n" for number in range(20)))
    monkeypatch.setattr(tune, "measure_bandwidth_mb_per_s", lambda *_: 30_000)
    monkeypatch.setattr(tune, "_list_unbuilt_engines", frozenset)
    monkeypatch.setattr(candidates, "get_machine", lambda: replace(get_machine(), cores=8))


@pytest.fixture
def run_tune(monkeypatch):
    def run_tune(fake, budget_s=UNLIMITED_S, objective="latency", engines=(), level="strict"):
        monkeypatch.setattr(sweeps, "run_sweep", fake.run_sweep)
        workload = {"dataset": "prompts", "max_new_tokens": 64, "objective": objective}
        data = {
            "name": "tune",
            "models": {"model": "model"},
            "datasets": {"prompts": {"path": "prompts.txt", "per_line": True}},
            "variants": {"searched": {"engine": "torch", "speculate": {"draft": "small"}}},
            "workloads": {"prompts": workload},
            "quality": {"level": level},
        }
        request = tune.TuneRequest(validate_flags(data, {}), budget_s, fake.now + budget_s, engines)
        tuner = tune.Tuner(request, fake.get_time)
        tuner.run(lambda line: None)
        return tuner

    return run_tune


def list_steps(fake):
    """Each sweep's variant names, whether it had the gate, and whether it saw held-out prompts."""
    return [
        (list(c["variants"]), bool(c["quality"]), "held_out" in c["datasets"]["prompts"]["path"])
        for c in fake.configs
    ]


def list_timed(fake):
    return [names[0] for names, has_gate, _ in list_steps(fake) if not has_gate]


def get_winner(tuner):
    return tuner.policy.select_answer().candidate.name


def is_finished(tuner):
    return not tuner.policy.propose_step() and not tuner.policy.plan_confirmation()


def check_answer_files(fake):
    """winner.yaml loads, and its winner is the source model or has passed on held-out prompts."""
    load_config(DIRECTORY / "winner.yaml")
    variants = yaml.safe_load((DIRECTORY / "winner.yaml").read_text())["variants"]
    if not (DIRECTORY / "results.json").exists():
        assert variants == {"baseline": SOURCE}
        return None
    rows = json.loads((DIRECTORY / "results.json").read_text())
    (row,) = (row for row in rows if row["recommended"])
    assert row["quality_gate"] == "pass"
    assert variants[row["variant"]] in fake.held_out_passes
    assert f"Winner: {row['variant']}" in (DIRECTORY / "winner.yaml").read_text()
    return row


def create_scripted_fake(**rates):
    """Every variant runs at 10 tok/s and passes, apart from `rates`."""
    fake = FakeSweeps(0)
    fake.get_rate = lambda name, *_: rates.get(name, 10)
    fake.get_gate = lambda name, _, is_held_out: fake.gates.get((name, is_held_out), "pass")
    return fake


@pytest.mark.parametrize("seed", range(12))
def test_each_call_keeps_its_budget_and_ends_with_a_valid_answer(seed, run_tune):
    generator = random.Random(seed)
    fake = FakeSweeps(seed, fault_share=0.2, cost_scale=generator.choice([0.5, 1, 3]))
    objective = generator.choice(["latency", "latency", "throughput"])
    for _ in range(3):
        start, budget_s = fake.now, generator.uniform(45, 600)
        tuner = run_tune(fake, budget_s, objective)
        assert fake.now - start <= 1.1 * budget_s
        assert fake.now - start >= 0.9 * budget_s or is_finished(tuner)
        assert bool(check_answer_files(fake)) == bool(tuner.policy.select_answer())


@pytest.mark.parametrize("seed", range(6))
def test_an_interrupt_at_any_time_leaves_a_valid_answer_and_loses_no_step(seed, run_tune):
    fake = FakeSweeps(seed)
    for _ in range(2):
        fake.interrupt_at = fake.now + random.Random(seed).uniform(0, 80)
        with pytest.raises(KeyboardInterrupt):
            run_tune(fake)
        check_answer_files(fake)
    winner = get_winner(run_tune(fake))
    assert len(list_timed(fake)) <= len(set(list_timed(fake))) + 2

    (DIRECTORY / "search" / "state.json").unlink()
    assert winner == get_winner(run_tune(FakeSweeps(seed)))


@pytest.mark.parametrize("seed", range(6))
def test_a_finished_search_has_the_fastest_passing_candidate_that_it_timed(seed, run_tune):
    fake = FakeSweeps(seed)
    tuner = run_tune(fake)
    winner = check_answer_files(fake)
    passing_rates = [
        one.tokens_per_s
        for one in tuner.policy.state.evaluations.values()
        if fake.get_gate(one.candidate.name, one.candidate.variant, True) == "pass"
    ]
    assert is_finished(tuner)
    assert winner["tokens_per_s"] >= max(passing_rates) / 1.05**2
    assert len(list_timed(fake)) == len(set(list_timed(fake)))

    sweep_count = len(fake.configs)
    assert get_winner(run_tune(fake, budget_s=5)) == get_winner(tuner)
    assert len(fake.configs) == sweep_count


@pytest.mark.parametrize("seed", range(4))
def test_the_search_leaves_time_to_confirm_its_leader(seed, run_tune):
    fake = FakeSweeps(seed)
    fake.rates = {FIRST: 150, f"{FIRST}_draft": 400}
    tuner = run_tune(fake, 200)
    assert not is_finished(tuner)
    assert get_winner(tuner) == f"{FIRST}_draft"
    assert tuner.policy.select_answer().stage == Stage.CONFIRMED
    assert len(list_timed(fake)) > 3


def test_losers_are_timed_once_and_neither_judged_nor_varied(run_tune):
    rates = {FIRST: 100, f"{FIRST}_ngram": 150, "llamacpp_q8_0": 70, "llamacpp_q6_k": 75}
    fake = create_scripted_fake(**rates, openvino_int8=50)
    assert get_winner(run_tune(fake)) == f"{FIRST}_ngram"
    timed = list_timed(fake)
    assert [name for name in timed if name.startswith("openvino")] == ["openvino_int8"]
    assert {"llamacpp_q5_k_m", f"{FIRST}_ngram_threads_4"} <= set(timed)
    assert not {"llamacpp_int4", "llamacpp_q8_0_ngram", "onnxruntime_fp32"} & set(timed)
    assert [step for step in list_steps(fake) if step[1] or step[2]] == [
        ([FIRST], True, True),
        ([f"{FIRST}_ngram"], True, True),
        ([FIRST, f"{FIRST}_ngram"], True, True),
    ]


def test_a_precision_that_fails_ends_its_chain_and_is_not_refined(run_tune):
    fake = create_scripted_fake(**{FIRST: 100}, llamacpp_q8_0=90, llamacpp_q6_k=200)
    fake.gates["llamacpp_q6_k", False] = "unclear"
    assert get_winner(run_tune(fake)) == FIRST
    assert not {"llamacpp_q5_k_m", "llamacpp_q6_k_ngram"} & set(list_timed(fake))


def test_fp32_is_tried_where_int8_fails_the_gate(run_tune):
    fake = create_scripted_fake(**{FIRST: 100}, onnxruntime_fp32=40, onnxruntime_fp32_self=60)
    fake.gates[FIRST, True] = "fail"
    assert get_winner(run_tune(fake)) == "onnxruntime_fp32_self"
    assert list(fake.configs[-1]["variants"]) == ["onnxruntime_fp32", "onnxruntime_fp32_self"]
    assert "onnxruntime_int4" not in list_timed(fake)


@pytest.mark.parametrize(("level", "has_gate"), [("strict", False), ("balanced", True)])
def test_a_tuned_export_is_timed_as_it_will_be_judged(level, has_gate, run_tune):
    fake = create_scripted_fake()
    run_tune(fake, level=level)
    assert (["onnxruntime_tuned"], has_gate, False) in list_steps(fake)


def test_a_leader_that_passes_only_on_the_search_prompts_is_not_the_answer(run_tune):
    rates = {"onnxruntime_int4": 200, "onnxruntime_int4_ngram": 300, f"{FIRST}_ngram": 130}
    fake = create_scripted_fake(**{FIRST: 100}, **rates)
    fake.gates = {("onnxruntime_int4", True): "fail", ("onnxruntime_int4_ngram", True): "fail"}
    tuner = run_tune(fake)
    assert (["onnxruntime_int4"], True, False) in list_steps(fake)
    assert get_winner(tuner) == check_answer_files(fake)["variant"] == f"{FIRST}_ngram"


def test_a_lead_that_paired_rounds_do_not_repeat_keeps_the_baseline(run_tune):
    fake = create_scripted_fake(**{FIRST: 100})

    def get_rate(name, *_):
        is_search = "search" in Path(fake.configs[-1]["datasets"]["prompts"]["path"]).name
        return {FIRST: 100, f"{FIRST}_ngram": 150 if is_search else 90}.get(name, 10)

    fake.get_rate = get_rate
    tuner = run_tune(fake)
    assert get_winner(tuner) == FIRST
    assert list(load_config(DIRECTORY / "winner.yaml").variants) == [FIRST]
    assert f"did not beat {FIRST} in paired rounds" in tuner.render_summary()


@pytest.mark.parametrize("fault", ["crash", "error", "hang"])
def test_a_broken_candidate_costs_only_itself(fault, run_tune):
    fake = create_scripted_fake(**{FIRST: 100}, openvino_int4=150, llamacpp_q8_0=120)
    fake.faults = {"openvino_int8": fault, f"{FIRST}_draft": fault}
    assert get_winner(run_tune(fake, 30_000)) == "openvino_int4"
    assert "llamacpp_q8_0_ngram" in list_timed(fake)


def test_the_next_call_retries_a_crashed_candidate(run_tune):
    fake = create_scripted_fake(**{FIRST: 100}, openvino_int8=150)
    fake.faults = {"openvino_int8": "crash"}
    assert "could not run: the engine crashed" in run_tune(fake).render_summary()
    fake.faults = {}
    assert get_winner(run_tune(fake)) == "openvino_int8"


def test_the_next_call_times_a_disturbed_loser_again(run_tune):
    fake = create_scripted_fake(**{FIRST: 100})
    fake.disturbed_names = {FIRST, f"{FIRST}_ngram"}
    run_tune(fake)
    fake = create_scripted_fake(**{FIRST: 100})
    run_tune(fake)
    assert list_timed(fake) == [f"{FIRST}_ngram"]


def test_if_nothing_runs_the_answer_is_the_source_model(run_tune):
    fake = FakeSweeps(0)
    fake.get_fault = lambda *_: "error"
    assert "No candidate has passed" in run_tune(fake).render_summary()
    assert check_answer_files(fake) is None


def test_an_engine_that_must_be_compiled_is_tried_last(run_tune, monkeypatch):
    monkeypatch.setattr(tune, "_list_unbuilt_engines", lambda: frozenset(["llamacpp"]))
    fake = create_scripted_fake(**{FIRST: 100})
    run_tune(fake)
    assert list_timed(fake)[-1] == "llamacpp_q8_0"


def test_throughput_finds_the_best_batch_size_without_speculation(run_tune):
    fake = FakeSweeps(1)
    run_tune(fake, objective="throughput")
    assert check_answer_files(fake)["batch_size"] == 32
    assert not any("speculate" in v for c in fake.configs for v in c["variants"].values())


def test_engines_limit_the_search(run_tune):
    fake = FakeSweeps(0)
    run_tune(fake, engines=("llamacpp",))
    assert all(name.startswith("llamacpp") for name in list_timed(fake))
    with pytest.raises(UserError, match=r"--engine openvin: .* Did you mean 'openvino'"):
        run_tune(fake, engines=("llamacpp", "openvin"))


@pytest.mark.parametrize("file", ["prompts.txt", "model/config.json"])
def test_changed_inputs_discard_the_earlier_answer(file, run_tune):
    fake = FakeSweeps(0)
    run_tune(fake)
    Path(file).write_text(Path(file).read_text().replace("1", "7"))
    fake.interrupt_at = fake.now + STARTUP_S / 2
    with pytest.raises(KeyboardInterrupt):
        run_tune(fake)
    assert check_answer_files(fake) is None


def test_a_short_budget_is_refused_with_one_that_is_accepted(run_tune, monkeypatch):
    monkeypatch.setattr(tune, "measure_bandwidth_mb_per_s", lambda *_: 1)
    fake = FakeSweeps(0)
    with pytest.raises(UserError, match=r"--budget is 100 s, .* 180 s here\. Use --budget 4m"):
        run_tune(fake, 100)
    assert (fake.configs, DIRECTORY.exists()) == ([], False)
    assert get_winner(run_tune(fake, 240))


def test_a_second_search_in_one_directory_is_refused(run_tune):
    with tune._lock_directory(DIRECTORY.resolve()), pytest.raises(UserError, match="set --name"):
        run_tune(FakeSweeps(0))


def test_an_ordinary_sweep_s_results_and_an_edited_config_are_not_lost(run_tune):
    directory = Path("results", "tune")
    directory.mkdir(parents=True)
    (directory / "results.json").write_text("{}")
    with pytest.raises(UserError, match="holds another sweep's results"):
        run_tune(create_scripted_fake())
    (directory / "results.json").unlink()
    run_tune(create_scripted_fake())
    (directory / "winner.yaml").write_text("# mine")
    run_tune(create_scripted_fake())
    assert [file.read_text() for file in directory.glob("winner-*")] == ["# mine"]
