"""The result files: their documented columns, spreadsheets, and results of earlier releases."""

import csv
import io

import pytest

import gensweep
from gensweep.analysis.compare.findings import Limits
from gensweep.analysis.compare.sweeps import compare_sweeps
from gensweep.analysis.document import FORMAT, read_document
from gensweep.analysis.files import write_results
from gensweep.core.errors import UserError
from gensweep.report.html import render_html
from gensweep.report.markdown import render_markdown
from gensweep.report.terminal import print_summary
from locations import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_results_of_every_format_open_whole(version):
    file = FIXTURES / f"results-format-{version}.json"
    results = gensweep.load_results(file)
    assert results.cells["recommended"].tolist() == [False, True, False, False] * 3
    assert results.cells["tokens_per_s"][1] == pytest.approx(139.5, abs=0.05)
    assert set(results.samples["phase"]) >= {"warmup", "timed", "confirm"}
    assert len(results.outputs) == 24
    assert "Use onnx int8" in render_html(read_document(file))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 1}', "not gensweep's"),
        ('{"format": 1, "ce', "cut short"),
        ('{"format": 99}', "Upgrade"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_document(tmp_path)


def test_names_stay_text_in_a_spreadsheet_and_numbers_stay_numbers(tmp_path):
    document = read_document(FIXTURES / "results-format-1.json")
    document["cells"][0].update(model="=1+1", variant='a,"b"\nc', task_drop=-0.25, ttft_ms=None)
    write_results(document, tmp_path)
    with (tmp_path / "results.csv").open(newline="", encoding="utf-8") as lines:
        row = next(csv.DictReader(lines))
    assert (row["model"], row["variant"]) == ("'=1+1", 'a,"b"\nc')
    assert (row["task_drop"], row["ttft_ms"], row["baseline"]) == ("-0.25", "", "true")
    assert read_document(tmp_path)["cells"][0]["model"] == "=1+1"


def test_a_baseline_of_format_1_compares_with_itself_cell_by_cell():
    document = read_document(FIXTURES / "results-format-1.json")
    comparison = compare_sweeps(document, document, Limits(), [])
    assert len(comparison.cells) == len(document["cells"])
    assert {cell.changes["tokens_per_s"].ratio for cell in comparison.cells} == {1}


def test_control_characters_are_shown_as_text(tmp_path):
    document = read_document(FIXTURES / "results-format-1.json")
    document["cells"][0]["variant_label"] = document["answers"][0]["sentence"] = "a\x1b[2Jb"
    write_results(document, tmp_path)
    print_summary(document, tmp_path, terminal := io.StringIO())
    csv_text = (tmp_path / "results.csv").read_text()
    for text in (csv_text, terminal.getvalue(), render_markdown(document)):
        assert "\x1b" not in text and "\\x1b" in text
