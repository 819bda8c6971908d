"""The report's words and numbers, without a browser."""

import io
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import synthetic_results as synthetic
from gensweep.core.formatting import format_number
from gensweep.report import payload
from gensweep.report import texts as report_texts
from gensweep.report.html import render_html
from gensweep.report.markdown import render_markdown
from gensweep.report.markdown_syntax import render_bullets, render_code_block, render_table
from gensweep.report.terminal import print_summary
from report_examples import build_choice_document

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = st.text("\\`*_[]()<>|&~$#!-+=.:/;1a é\n", min_size=1).filter(str.strip)


def parse_texts(markdown):
    """The text of each block, which must hold nothing but text."""
    inlines = [token.children for token in MARKDOWN.parse(markdown) if token.type == "inline"]
    assert {child.type for children in inlines for child in children} <= {"text"}
    return ["".join(child.content for child in children) for children in inlines]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(MARKUP)
def test_text_survives_markdown(text):
    line = " ".join(text.split())
    assert parse_texts(render_bullets([text])) == [line]
    assert parse_texts(render_table(["a", "b"], [[text, "end"]])) == ["a", "b", line, "end"]
    (block,) = MARKDOWN.parse(render_code_block(f"{text}\n```\nend", "python"))
    assert block.content == f"{text}\n```\nend\n"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, ""),
        (math.nan, ""),
        (0, "0"),
        (0.01234, "0.0123"),
        (17.06, "17.1"),
        (12345.6, "12,346"),
    ],
)
def test_numbers(value, text):
    assert format_number(value) == text


@pytest.mark.parametrize("render", [render_html, render_markdown])
def test_both_reports_give_the_answer_and_its_caveats(render):
    document = synthetic.build()
    synthetic.break_cell(document, 4, "unsupported", "No such precision.")
    document["cells"][2].update(slowing=True, speedup_low=4.01, speedup_high=4.39)
    document["datasets"]["chat"]["skipped"] = {"empty prompt": 3}
    text = render(document)
    for expected in (
        document["answers"][0]["sentence"],
        "These results are made up.",
        "4.01× to 4.39×",
        f"gensweep ship results/demo --cell {document['cells'][2]['cell_id']} -o",
        "⚠ slowing",
        "3 records skipped (empty prompt)",
        "No such precision.",
        "static batches, with no request queue",
    ):
        assert expected in text


def test_the_page_the_summary_and_the_terminal_give_the_same_answer():
    document = build_choice_document()
    document["answers"][0]["notes"] = ["It needs /private/bin/python."]
    print_summary(document, Path(), terminal := io.StringIO())
    page, markdown = render_html(document), render_markdown(document)
    expected = (
        "Use small with onnx int8 for chat. It scores 86.0% on your task, replies in 824 ms "
        "and costs 0.0500 per 1,000 requests."
    )
    for text in (page, markdown, terminal.getvalue()):
        assert expected in text and "tiny is cheaper, but scores 55%." in text
    assert markdown.split("\n\n")[1] == f"**{expected}**"
    assert re.search(r"small with onnx int8 +chat +86.0% +824 ms .* 0.0500", terminal.getvalue())
    assert "private" not in markdown


def test_markdown_leaves_unmeasured_values_blank():
    document = synthetic.build()
    document["cells"][2].update(peak_rss_mb=None, why_not="last")
    texts = parse_texts(render_markdown(document).replace("**", ""))
    assert texts[texts.index("recommended; last") - 1] == ""


def test_a_long_summary_fits_a_comment_and_says_what_it_leaves_out():
    document = synthetic.build(models="ab", workloads=synthetic.make_grid(), threads=(1, 2, 4, 8))
    text = render_markdown(document)
    assert len(text) < 65_536
    assert "4 more answers" in text
    assert text.count("| baseline") == text.count("| recommended") == 12


def test_values_that_json_lacks_are_blank_in_the_page():
    document = synthetic.build()
    document["cells"][0]["kl"] = math.inf
    data = json.loads(re.search(r'id="payload">(.*?)</script>', render_html(document))[1])
    assert data["cells"][0][data["columns"].index("kl")] is None


def test_thinning_keeps_the_marked_calls_and_the_full_counts(monkeypatch):
    monkeypatch.setattr(payload, "MAX_CALLS", 15)
    monkeypatch.setattr(report_texts, "MAX_OUTPUTS", 10)
    detail = payload.build_payload(synthetic.build())["details"][0]
    phases = [call[0] for call in detail["calls"]]
    assert phases == ["warmup", "warmup", "timed", "retaken", "timed"]
    assert detail["callCount"] == 15
    assert (len(detail["texts"]["pairs"]), detail["texts"]["outputCount"]) == (2, 4)


def test_a_long_output_is_cut_around_its_first_difference():
    document = synthetic.build()
    document["prompt_sets"]["prompts"][3]["source_output"] = "a" * 50_000 + "source" + "b" * 9_000
    document["details"][0]["outputs"][3]["text"] = "a" * 50_000 + "own" + "b" * 9_000
    data = payload.build_payload(document)
    output, source = (data["texts"][i] for i in data["details"][0]["texts"]["pairs"][0][-2:])
    assert "aownb" in output and "asourceb" in source
    assert output.index("own") == source.index("source") and len(output) < 2_000
