"""`score_sample`, `min_task_score` and `--require-answer`, through the real pipeline."""

import pytest

from server_fixtures import build_stub_command
from sweeps import Project
from toy_sweeps import ToyProject, make_toy_variant

pytestmark = pytest.mark.slow

METRIC = "def score(output, reference):\n    return float(reference == 'easy')\n"


def write_dataset(project, **settings):
    rows = (f"T{n},the cat sat {'on the mat ' * n},{'easy' if n else 'hard'}\n" for n in range(12))
    (project.directory / "tickets.csv").write_text("ID,Ticket,Answer\n" + "".join(rows))
    (project.directory / "metric.py").write_text(METRIC)
    dataset = {"path": "tickets.csv", "field": "Ticket", "metric": "metric.py:score", "sample": 2}
    return {"tickets": dataset | settings}


def test_more_records_settle_a_floor_without_timing_again(tmp_path, tiny_model):
    project = ToyProject(tmp_path, tiny_model())
    workload = {
        "dataset": "tickets",
        "max_new_tokens": 4,
        "objective": "cost",
        "min_task_score": 0.5,
    }
    config = {
        "variants": {"v": make_toy_variant(threads=[1, 2])},
        "workloads": {"w": workload},
        "price_per_hour": 1,
    }
    project.write(datasets=write_dataset(project), **config)
    assert "too small to decide" in project.run("--require-answer", status=3).stderr
    assert not project.run("--require-answer", status=3).jobs  # also when it is up to date
    ids = [cell["cell_id"] for cell in project.read_document()["cells"]]

    project.write(datasets=write_dataset(project, score_sample=12), **config)
    ran = project.run("--require-answer")
    assert "measure_speed" not in ran.stages
    assert len(ran.filter_events("generate")) == 10  # once for both thread counts
    cells = project.read_document()["cells"]
    assert [cell["cell_id"] for cell in cells] == ids
    assert [cell["task_score"] for cell in cells] == [pytest.approx(11 / 12, 1e-5)] * 2
    assert sum(cell["chosen"] for cell in cells) == 1
    rows = [row for row in project.read_rows(file="outputs.csv") if row["cell_id"] == ids[0]]
    assert [(row["ID"], row["score"]) for row in rows] == [
        (f"T{n}", "1.0" if n else "0.0") for n in range(12)
    ]
    assert [row["timed"] for row in rows].count("true") == 2
    assert {row["finish_reason"] for row in rows} == {"length"}


def test_a_server_is_scored_on_the_untimed_records_and_equal_models_tie(tmp_path, tiny_model):
    project = Project(tmp_path)
    command = build_stub_command("--tokenizer {model} --ttft-ms 5 --tpot-ms 1")
    project.write(
        models={"a": tiny_model(), "b": tiny_model()},
        datasets=write_dataset(project, score_sample=12),
        variants={"stub": {"engine": "server", "command": command}},
        workloads={"w": {"dataset": "tickets", "max_new_tokens": 4, "batch_size": 4}},
    )
    assert "on 10 more records" in project.run().stderr
    document = project.read_document()
    assert [cell["scored_records"] for cell in document["cells"]] == [12, 12]
    assert [cell["chosen"] for cell in document["cells"]] == [True, False]
    assert [rival["outcome"] for rival in document["choices"][0]["rivals"]] == ["tied"]
