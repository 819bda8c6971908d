"""What a report leaves out, and `gensweep report`."""

import sys

import pytest

import synthetic_results as synthetic
from gensweep.analysis.document import read_document
from gensweep.analysis.redaction import redact_document
from gensweep.cli.main import main
from gensweep.report.html import render_html
from gensweep.report.privacy import shorten_paths
from locations import ROOT
from report_examples import build_choice_document


@pytest.fixture
def run_report(monkeypatch):
    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["gensweep", "report", *map(str, arguments)])
        return main()

    return run_command


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ann/My Data/tickets.csv", "…/tickets.csv"),
        ("cannot read '/home/ann b/x.py', line 3", "cannot read '…/x.py', line 3"),
        ("see /home/ann/x.log: 3 tokens/s", "see …/x.log: 3 tokens/s"),
        ("/opt/ann/serve --model=/home/ann/m --port 1", "…/serve --model=…/m --port 1"),
        ("python=/a/bin/python, python=/b/bin/python", "python=…/python, python=…2/python"),
        ("/home/ann/models/mine/", "…/mine/"),
        ("PATH:/home/ann/x/y", "PATH:…/y"),
        ("file:///home/ann/x.whl", "…/x.whl"),
        ("http://localhost:8000/v1/models and org/model", None),
    ],
)
def test_absolute_paths_lose_their_directories(text, expected):
    assert shorten_paths({"config": {"samples": [text]}})["config"]["samples"] == [expected or text]


def test_a_report_is_small_and_holds_no_absolute_path():
    document = read_document(ROOT / "tests/fixtures/results-format-1.json")
    document["models"]["smol"]["source"] = "/private/models/smol"
    document["config"]["cache_dir"] = "/private/cache"
    synthetic.break_cell(document, 3, reason="OSError: /private/cache/model.bin is missing")
    next(iter(document["prompt_sets"].values()))[0]["text"] = "What is in /etc/hosts?"
    page = render_html(document)
    assert len(page.encode()) < 200_000
    assert "private" not in page and "…/model.bin" in page
    assert document["answers"][0]["artifact"] not in page
    assert "What is in /etc/hosts?" in page


def test_no_texts_leaves_out_every_text_of_the_user(run_report, tmp_path):
    document = build_choice_document()
    document["config"]["system"] = "SECRET system"
    document["prompt_sets"]["prompts"][0].update(
        user_text="SECRET prompt", reference="SECRET reference", source_output="SECRET source"
    )
    document["details"][0]["outputs"][0]["text"] = "SECRET output"
    document["choices"][0]["disagreements"][0]["prompt"] = "SECRET record"
    document["cells"][1]["why_not"] = "quality: not measured: SECRET judge"
    document["answers"][0]["notes"] = ["v is ruled out (2 of 9 requests failed (SECRET server))."]
    synthetic.break_cell(document, 4, reason="SECRET error")
    synthetic.write(document, tmp_path / "results.json")
    assert run_report(tmp_path) == run_report(tmp_path, "--no-texts") == 0
    full, forwarded = (
        (tmp_path / name).read_text() for name in ("report.html", "report-no-texts.html")
    )
    for kind in ("system", "prompt", "reference", "source", "output", "record", "error"):
        assert f"SECRET {kind}" in full
    assert "SECRET judge" in full and "SECRET server" in full
    assert "SECRET" not in forwarded and "digest:" not in forwarded
    assert "Use small with onnx int8" in forwarded


def test_a_baseline_file_renders_without_its_digests(run_report, tmp_path):
    file = synthetic.write(redact_document(synthetic.build()), tmp_path / "baseline.json")
    assert run_report(file) == 0
    assert "digest:" not in (tmp_path / "baseline.html").read_text()


def test_only_an_html_file_is_replaced(run_report, tmp_path, capsys):
    file = synthetic.write(synthetic.build(), tmp_path / "results.json")
    assert run_report(tmp_path, "-o", file) == 2
    assert "ends in .html" in capsys.readouterr().err
    assert run_report(tmp_path, "-o", file / "report.html") == 2
    assert read_document(file)["name"] == "demo"
