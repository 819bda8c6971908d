"""`gensweep merge`, and outputs.csv."""

import csv
import sys

import pytest

import gensweep
import synthetic_results as synthetic
from choice_results import build_document, get_chosen, make_model
from gensweep.analysis.document import read_document
from gensweep.analysis.files import write_results
from gensweep.analysis.merge import merge_documents
from gensweep.analysis.redaction import redact_document
from gensweep.cli.main import main
from locations import ROOT

RELEASED = ROOT / "tests" / "fixtures" / "results-format-1.json"
SCORES = [1] * 15 + [0] * 5


def build_run(seconds, price, scores=SCORES, objective="cost"):
    model = make_model(seconds, scores, price_per_hour=price, hardware=f"{seconds} s CPU")
    document = build_document({"m": model}, objective)
    document["config"]["price_per_hour"] = price
    return document


def read_rows(file):
    with file.open(newline="", encoding="utf-8") as lines:
        return list(csv.DictReader(lines))


@pytest.fixture
def run_merge(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["gensweep", "merge", *map(str, arguments)])
        return main()

    return run_command


@pytest.mark.parametrize(
    ("price", "objective", "expected"),
    [(2, None, "large"), (8, None, "small"), (8, "latency", "large")],
)
def test_each_machine_has_its_own_price(price, objective, expected):
    runs = {"small": build_run(4, 1), "large": build_run(1, price)}
    merged = merge_documents(runs, "both", objective)
    (choice,) = merged["choices"]
    assert (get_chosen(merged, "run"), choice["settled"]) == (expected, True)
    assert choice["sentence"].startswith(f"Use m with v on {expected}:")
    assert choice["notes"][-1].startswith("Timings of different runs are unpaired")
    assert ("on small is cheaper" in choice["notes"][0]) == bool(objective)
    assert [detail["baseline"] for detail in merged["details"]] == [0, 1]


def test_a_machine_on_which_the_task_suffers_is_not_chosen():
    runs = {"cheap": build_run(1, 1, [1] * 5 + [0] * 15), "sound": build_run(1, 9)}
    assert get_chosen(merge_documents(runs, "both"), "run") == "sound"


@pytest.mark.parametrize("difference", ["dataset", "min_top1", "min_task_score"])
def test_other_records_or_limits_under_the_same_name_are_not_compared(difference):
    runs = {"a": build_run(1, 1), "b": build_run(2, 1)}
    other = runs["b"]
    for settings in (
        other,
        other["details"][0]["meaning"]["workload"],
        other["answers"][0]["goal"],
    ):
        settings.update({difference: 0.5} if difference in settings else {})
    choices = merge_documents(runs, "both")["choices"]
    assert [(one["workload"], one["cell"]) for one in choices] == [("triage", 0), ("triage (b)", 1)]
    assert choices[0]["notes"][-1].startswith("No workload of b has the same records")


def test_another_model_under_the_same_name_needs_a_task_score():
    runs = {"a": build_run(1, 1, None), "b": build_run(2, 1, None)}
    assert get_chosen(merge_documents(runs, "both"), "run") == "a"
    runs["b"]["models"]["m"].update(source="/copy", weights_digest="1")
    runs["a"]["models"]["m"]["weights_digest"] = "1"
    assert get_chosen(merge_documents(runs, "both"), "run") == "a"
    runs["b"]["models"]["m"]["weights_digest"] = "2"
    merged = merge_documents(runs, "both")
    assert (get_chosen(merged), list(merged["models"])) == (None, ["m", "m (b)"])


def test_scores_of_released_results_are_compared_unpaired():
    runs = {"new": build_run(2, 1, [1] * 38 + [0] * 2), "old": build_run(1, 1, [1, 0] * 20)}
    old = runs["old"]
    del old["cells"][0]["scored_records"], old["details"][0]["untimed_outputs"]
    old["details"][0]["prompt_set"] = "prompts"
    old["prompt_sets"]["prompts"] *= 10
    merged = merge_documents(runs, "both")
    assert get_chosen(merged, "run") == "new"
    assert merged["choices"][0]["notes"][0].endswith("95.0% for m with v on new, unpaired.")


def test_released_results_merge_with_prices_given_afterwards(run_merge, tmp_path, capsys):
    for name in ("small", "large"):
        document = read_document(RELEASED)
        document["details"][1]["outputs"][0]["text"] = name
        synthetic.write(document, tmp_path / name / "results" / "default" / "results.json")
    small, large = "small/results/default", "large/results/default"
    prices = "--price", f"{small}=1", "--price", f"{large}=3"
    assert run_merge(small, large, "-o", "both", "--objective", "cost", *prices) == 0
    assert "chat: Use smol with onnx int8 on small: a cost of" in capsys.readouterr().out
    results = gensweep.load_results("both")
    cells = results.cells
    assert cells["cell_id"].is_unique and set(results.samples["cell_id"]) <= set(cells["cell_id"])
    assert (
        cells[cells["chosen"]]["run"].tolist() == ["small"] * 3 == ["small"] * len(results.choices)
    )
    assert cells["cost_per_1k_requests"][13] == pytest.approx(
        3 / 3.6 / cells["requests_per_s"][13], 1e-5
    )
    outputs = read_rows(tmp_path / "both" / "outputs.csv")
    assert {row["variant_label"] for row in outputs if row["output"] == "large"} == {
        "onnx int8 on large"
    }
    assert "other hardware" not in (tmp_path / "both" / "summary.md").read_text()
    assert "onnx int8 on large" in (tmp_path / "both" / "report.html").read_text()
    assert run_merge(small, large, "-o", "both") == 0  # an earlier merge is replaced


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a -o out", "two or more different"),
        ("a b a/results.json -o out", "each of them once"),
        ("a missing -o out", "missing: No such file"),
        ("a b -o a", "not an empty directory"),
        ("a b -o out --price c=1", "not among the results"),
        ("a b -o out --price a=1", "already has price_per_hour: 2"),
        ("a redacted -o out", "gensweep baseline"),
        ("a merged -o out", "already merged"),
    ],
)
def test_bad_arguments_are_refused(run_merge, tmp_path, capsys, arguments, message):
    runs = {"a": build_run(1, 2), "b": build_run(2, 2)}
    others = {"redacted": redact_document(runs["a"]), "merged": merge_documents(runs, "merged")}
    for name, document in (runs | others).items():
        synthetic.write(document, tmp_path / name / "results.json")
    assert run_merge(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert read_document(tmp_path / "a") == runs["a"] and not (tmp_path / "out").exists()


def test_outputs_keep_the_records_own_columns_as_text(tmp_path):
    document = build_run(1, 1, [0.5])
    columns = {"output": "=A1", "record_output": 'a,"b"\nc', "=name": "x"}
    document["record_sets"]["records"][0]["columns"] = columns
    document["details"][0]["untimed_outputs"][0].update(text="@SUM(1)", finish_reason="length")
    write_results(document, tmp_path)
    (row,) = read_rows(tmp_path / "outputs.csv")
    assert dict(list(row.items())[4:]) == {
        "record": "1",
        "timed": "false",
        "output": "'@SUM(1)",
        "score": "0.5",
        "finish_reason": "length",
        "record_record_output": "'=A1",
        "record_output": 'a,"b"\nc',
        "'=name": "x",
    }


def test_an_objective_given_afterwards_joins_runs_that_had_different_ones():
    runs = {"a": build_run(1, 9), "b": build_run(1, 1, objective="throughput")}
    assert get_chosen(merge_documents(runs, "m", "cost"), "run") == "b"
