"""Events during and between sweeps that must not leave a wrong figure or a stale result."""

import shutil

import pytest

from fakes import make_call
from gensweep.measure.rate import compute_log_half_width, compute_tokens_per_s
from gensweep.store import hub
from toy_sweeps import ToyProject, make_toy_variant


@pytest.fixture
def project(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    project.write()
    return project


def test_one_long_pause_widens_the_interval_as_far_as_it_moves_the_rate():
    calls = [make_call(0, 10.1 if number == 50 else 0.1, 16, round=number) for number in range(300)]
    assert compute_tokens_per_s(calls) == pytest.approx(120)
    assert (
        compute_tokens_per_s(calls) * (1 + compute_log_half_width(calls, stopped_narrow=False))
        > 160
    )


def test_a_hub_dataset_is_pinned_until_a_refresh(tmp_path, monkeypatch):
    from huggingface_hub import DatasetInfo, HfApi

    commits = iter(["first", "second"])
    monkeypatch.setattr(
        HfApi, "dataset_info", lambda *_, **__: DatasetInfo(id="d", sha=next(commits))
    )
    pins = [
        hub.pin_dataset("owner/d", "main", tmp_path, refresh) for refresh in (False, False, True)
    ]
    assert pins == ["first", "first", "second"]


@pytest.mark.slow
def test_a_call_during_which_the_engine_was_stopped_is_retaken(project):
    project.set_faults({"at": "generate", "prompt": 8, "do": "stop_once"})
    project.run()
    samples = project.read_rows(file="samples.csv")
    assert [sample["phase"] for sample in samples] == ["warmup", "retaken", "timed", "timed"]
    assert float(samples[1]["latency_ms"]) > 1000
    assert project.read_rows()[0]["disturbed"] == "false"


@pytest.mark.slow
def test_memory_in_a_child_process_counts(project):
    project.set_faults({"at": "load", "do": "hold_memory_in_a_child"})
    project.run()
    assert 200 < float(project.read_rows()[0]["peak_rss_mb"]) < 300


@pytest.mark.slow
def test_a_variable_that_steers_a_runtime_times_again(project):
    project.run()
    project.environment["UNRELATED"] = "1"
    assert not project.run().timed
    project.environment["OMP_WAIT_POLICY"] = "PASSIVE"
    ran = project.run()
    assert (ran.timed, ran.exported) == ({("a", 8)}, [])


@pytest.mark.slow
def test_weights_that_change_during_an_export_are_not_stored_under_the_old_key(project):
    weights = project.directory / "model" / "model.safetensors"
    original = weights.read_bytes()
    project.set_faults({"at": "export", "do": "edit_weights"})
    assert "changed while the sweep ran" in project.run(status=1).stderr
    weights.write_bytes(original)
    project.set_faults()
    assert project.run().exported == ["a"]


@pytest.mark.slow
def test_clean_keeps_an_export_that_another_sweep_names(project):
    project.run()
    (artifact,) = project.cache.glob("export_artifact/*/artifact")
    project.write("user", variants={"v": make_toy_variant(artifact=artifact)})
    project.run(name="user")
    shutil.rmtree(project.directory / "results" / "sweep")
    project.run_command("clean")
    assert (artifact / "weights").exists()
    shutil.rmtree(project.directory / "results" / "user")
    project.run_command("clean")
    assert not artifact.exists()
