"""The summary for a pull request."""

from dataclasses import astuple
from typing import Any

from gensweep.analysis.document import Answer, Choice, Document
from gensweep.core.formatting import format_count, format_number, format_percent, format_ratio
from gensweep.report import summary
from gensweep.report.headline import build_headline, list_choice_reasons, tabulate_headline
from gensweep.report.markdown_syntax import (
    escape_markdown,
    render_bullets,
    render_code_block,
    render_table,
)
from gensweep.report.privacy import shorten_paths
from gensweep.report.ship_command import format_ship_command
from gensweep.report.summary import MAX_ANSWERS, MAX_ROWS

_HEADER = [
    *("Variant", "Batch", "Users", "Requests/s", "Task score", "Cost per 1,000 requests"),
    *("Tokens/s", "Speedup", "In paired rounds"),
    *("Top-1", "Gate", "First token, ms", "Memory, MB", "Remarks"),
]


def render_markdown(document: Document) -> str:
    """The answer, each model's own with the fastest cells behind it, and what did not run."""
    document = shorten_paths(document)
    headline = build_headline(document)
    header, rows = tabulate_headline(headline, document)
    blocks = [
        f"## gensweep: {escape_markdown(document['name'])}",
        f"**{escape_markdown(headline.sentence)}**",
        render_bullets(headline.notes),
        render_table(header, rows) if rows else "",
        _describe_omitted(headline.omitted_point_count, "more point"),
        escape_markdown(summary.describe_run(document)),
        render_bullets(summary.list_warnings(document)),
    ]
    for choice in list_choice_reasons(document)[:MAX_ANSWERS]:
        if choice["sentence"] or choice["notes"]:
            blocks += _render_reasons(f"{choice['workload']}: the choice", choice)
    groups = summary.rank_groups(document)
    for answer in document["answers"][:MAX_ANSWERS]:
        blocks += _render_answer(document, answer, groups[answer["group"]])
    blocks.append(_describe_omitted(len(document["answers"]) - MAX_ANSWERS, "more answer"))
    if problems := summary.list_problems(document):
        header = ["Status", "Model", "Variant", "Workloads", "Reason"]
        blocks += [
            "### Cells that did not run",
            render_table(header, map(astuple, problems[:MAX_ROWS])),
        ]
        blocks.append(_describe_omitted(len(problems) - MAX_ROWS, "more row"))
    return "\n\n".join(filter(None, [*blocks, summary.SCOPE])) + "\n"


def _render_reasons(title: str, answer: Answer | Choice) -> list[str]:
    return [
        f"### {escape_markdown(title)}",
        escape_markdown(answer["sentence"]),
        render_bullets(answer["notes"]),
    ]


def _render_answer(document: Document, answer: Answer, ranked: list[dict[str, Any]]) -> list[str]:
    cells = [cell for cell in ranked if cell["status"] == "ok"]
    shown = summary.select_leaders(cells)
    blocks = [
        *_render_reasons(summary.format_answer_title(answer), answer),
        render_table(_HEADER, map(_format_row, shown)) if shown else "",
        _describe_omitted(len(cells) - len(shown), "slower cell"),
    ]
    if answer["cell"] is not None:
        command = format_ship_command(document, document["cells"][answer["cell"]])
        blocks += ["How to load it:", render_code_block(command, "sh")]
    return blocks


def _format_row(cell: dict[str, Any]) -> list[object]:
    roles = cell["roles"] + ["baseline"] * cell["baseline"]
    remarks = [*roles, *(f"⚠ {flag}" for flag in cell["flags"]), cell["why_not"]]
    return [
        cell["variant_label"],
        cell["batch_size"] if cell.get("requests") is None else None,
        cell.get("concurrency"),
        cell.get("request_rate"),
        format_percent(cell["task_score"]),
        format_number(cell.get("cost_per_1k_requests")),
        format_number(cell["tokens_per_s"]),
        format_ratio(cell["speedup"]),
        summary.describe_confirmation(cell),
        format_percent(cell["top1_agreement"]),
        cell["quality_gate"],
        format_number(cell["ttft_ms"]),
        f"{format_number(cell['peak_vram_mb'])} GPU"
        if cell["peak_vram_mb"]
        else format_number(cell["peak_rss_mb"]),
        "; ".join(filter(None, remarks)),
    ]


def _describe_omitted(amount: int, noun: str) -> str:
    return f"See report.html for {format_count(amount, noun)}." if amount > 0 else ""
