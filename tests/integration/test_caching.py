"""What a change recomputes, judged by the jobs that ran and the entries that they built."""

import os
import shutil

import pytest

from toy_sweeps import REPORTING, ToyProject, make_grid, make_toy_variant

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_model):
    """Shared, since every test brings the cache to the state that it needs."""
    return ToyProject(tmp_path_factory.mktemp("caching"), tiny_model())


def run_until_cached(project, **config):
    project.write(**config)
    return project.run()


def test_nothing_runs_again_whatever_happens_around_the_sweep(project):
    first = run_until_cached(project)
    assert first.jobs >= {"export_artifact", "measure_speed", *REPORTING}
    assert (first.exported, first.timed) == (["a"], {("a", 8)})

    shutil.rmtree(project.directory / ".snakemake", ignore_errors=True)
    for file in [*project.directory.glob("model/*"), *project.directory.glob("*.*")]:
        os.utime(file)
    again = project.run("--cores", "3")
    assert (again.jobs, again.built, again.events) == (set(), set(), [])
    assert "up to date" in again.stderr


def test_new_cells_cost_only_themselves_and_the_report_follows_every_edit(project):
    run_until_cached(project)
    first_ids = set(project.read_outputs())

    ran = run_until_cached(project, workloads=make_grid(8, 16))
    assert (ran.exported, ran.timed) == ([], {("a", 16)})
    assert ran.stages - {"encode_prompts"} == {"measure_speed"}

    variants = {"v": make_toy_variant(), "newcomer": make_toy_variant("b")}
    ran = run_until_cached(project, variants=variants, workloads=make_grid(8, 16))
    assert (ran.exported, ran.timed) == (["b"], {("b", 8), ("b", 16)})
    assert ran.jobs == {"export_artifact", "measure_speed", *REPORTING}
    assert len(project.read_rows()) == 4 and "newcomer" in project.report()
    speeds = {key: cell["tokens_per_s"] for key, cell in project.read_statuses().items()}

    renamed = {"renamed": make_toy_variant("b"), "v": make_toy_variant()}
    ran = run_until_cached(
        project, models={"n": "model"}, variants=renamed, workloads={"w": make_grid(16, 8)["grid"]}
    )
    assert (ran.jobs, ran.built) == (REPORTING, set())
    assert "renamed" in project.report() and "newcomer" not in project.report()
    assert {key: cell["tokens_per_s"] for key, cell in project.read_statuses().items()} == speeds

    ran = run_until_cached(project)
    assert (ran.jobs, ran.built) == (REPORTING, set())
    assert set(project.read_outputs()) == first_ids and "renamed" not in project.report()


def test_a_second_sweep_reuses_the_first_and_a_deleted_report_comes_back(project):
    run_until_cached(project)
    project.write("second")
    ran = project.run(name="second")
    assert (ran.jobs, ran.built) == (REPORTING, set())
    assert project.read_rows("second") == project.read_rows()

    (project.directory / "results/second/report.html").unlink()
    assert project.run(name="second").jobs == {"render_report", "summarize"}


def test_an_edited_plug_in_redoes_its_own_stages(project):
    run_until_cached(project)
    before, file = project.read_outputs(), project.directory / "toy_engine.py"
    text = file.read_text()
    file.write_text(text.replace("SHIFT = 0", "SHIFT = 1"))
    ran = project.run()
    file.write_text(text)
    assert ran.stages == {"export_artifact", "measure_speed"}
    assert project.read_outputs().keys() == before.keys() and project.read_outputs() != before


def test_an_edited_model_or_dataset_redoes_what_depends_on_it(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "Once upon a time"}\n')
    workloads = {"chat": {"dataset": "d", "max_new_tokens": 4}, **make_grid(8)}
    run_until_cached(project, datasets={"d": {"path": "prompts.jsonl"}}, workloads=workloads)

    edit_preserving_stat(prompts, lambda content: content.replace(b"time", b"tide"))
    ran = project.run()
    assert ran.stages == {"sample_dataset", "encode_prompts", "measure_speed"}
    assert len(ran.timed) == 1 and ("a", 8) not in ran.timed
    assert "Once upon a tide" in str(project.read_document()["prompt_sets"])

    before = project.read_outputs()
    weights = tmp_path / "model/model.safetensors"
    edit_preserving_stat(weights, lambda content: content[:-1] + bytes([content[-1] ^ 1]))
    ran = project.run()
    assert ran.exported == ["a"] and len(ran.timed) == 2 and "sample_dataset" not in ran.stages
    assert all(outputs != before[cell] for cell, outputs in project.read_outputs().items())


def edit_preserving_stat(file, change):
    """Change the content, but neither the size nor the modification time."""
    status = file.stat()
    file.write_bytes(change(file.read_bytes()))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size


def test_an_edit_during_a_run_is_not_stored_under_the_old_key(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    project.write()
    project.set_faults({"at": "export", "do": "edit_self"})
    ran = project.run(status=1)
    assert "toy_engine.py changed while the sweep ran" in ran.stderr and not ran.timed


def test_a_real_engine_exports_once_per_precision_and_again_if_truncated(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    onnx = {"engine": "onnxruntime", "precision": "fp32", "threads": 1}
    run_until_cached(project, variants={"v": onnx})
    outputs = project.read_outputs()

    ran = run_until_cached(project, variants={"v": onnx, "more": {**onnx, "threads": 2}})
    assert ran.stages == {"measure_speed"} and len(ran.built) == 1

    largest = max(project.cache.glob("export_artifact/*/artifact/*"), key=os.path.getsize)
    os.truncate(largest, 1000)
    ran = run_until_cached(project, variants={"v": onnx}, workloads=make_grid(8, 9))
    assert ran.stages - {"encode_prompts"} == {"export_artifact", "measure_speed"}
    assert outputs.items() < project.read_outputs().items()
