"""The ranked tables and the answer that end a run."""

from collections import Counter
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gensweep.analysis.document import Document
from gensweep.core.formatting import escape_controls, format_count
from gensweep.report import summary
from gensweep.report.headline import build_headline, list_choice_reasons, tabulate_headline
from gensweep.report.summary import MAX_ANSWERS, MAX_ROWS, rank_groups, select_leaders

COLUMNS = {
    "users": ("concurrency", "{}"),
    "rate": ("request_rate", "{:g}"),
    "tok/s": ("tokens_per_s", "{:.1f}"),
    "speedup": ("speedup", "{:.2f}×"),
    "req/s": ("requests_per_s", "{:.2f}"),
    "refresh s": ("refresh_s", "{:.2f}"),
    "amortized req/s": ("amortized_requests_per_s", "{:.2f}"),
    "cost/1k": ("cost_per_1k_requests", "{:.3g}"),
    "first ms": ("ttft_ms", "{:.0f}"),
    "first p95": ("ttft_p95_ms", "{:.0f}"),
    "errors": ("error_share", "{:.0%}"),
    "GPU MB": ("peak_vram_mb", "{:.0f}"),
    "J/tok": ("energy_j_per_token", "{:.3g}"),
    "bandwidth": ("bandwidth_share", "{:.0%}"),
    "MB": ("peak_rss_mb", "{:.0f}"),
    "top-1": ("top1_agreement", "{:.3f}"),
    "task": ("task_score", "{:.3f}"),
    "gate": ("quality_gate", "{}"),
}


def _create_table(*titles: str) -> Table:
    return Table(
        *titles, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )


def _build_table(cells: list[dict[str, Any]]) -> Table:
    shown = select_leaders(cells)
    columns = {
        title: c
        for title, c in COLUMNS.items()
        if any(cell.get(c[0]) is not None for cell in shown)
    }
    # Cells on a GPU are described by its figures, and the host's memory would crowd them out.
    if "GPU MB" not in columns:
        columns.pop("bandwidth", None)
    elif all(cell["peak_vram_mb"] or cell["status"] != "ok" for cell in shown):
        columns.pop("MB", None)
    table = _create_table("variant")
    for title in [*columns, ""]:
        table.add_column(title, justify="right" if title else "left", no_wrap=True)
    sizes = len({cell["batch_size"] for cell in cells}) > 1
    for cell in shown:
        label = cell["variant_label"] + (f" batch={cell['batch_size']}" if sizes else "")
        figures = [
            "" if cell.get(key) is None else form.format(cell[key])
            for key, form in columns.values()
        ]
        flags = cell["roles"][:1] + cell["flags"]
        note = ", ".join(flags) if cell["status"] == "ok" else cell["status"]
        table.add_row(Text(label), *figures, note, style="bold" if cell["recommended"] else None)
    return table


def _escape_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _escape_texts(key): _escape_texts(item)
            for key, item in value.items()
            if key not in ("outputs", "untimed_outputs", "disagreements")
        }
    if isinstance(value, list):
        return list(map(_escape_texts, value))
    return escape_controls(value) if isinstance(value, str) else value


def print_summary(document: Document, directory: Path, terminal: TextIO) -> None:
    """Each model's ranked cells, what could not run and then the answer, which stays in view."""
    console = Console(file=terminal, markup=False, highlight=False, emoji=False)
    console.width = console.width if terminal.isatty() else 130
    document = _escape_texts({**document, "samples": {}, "prompt_sets": {}, "record_sets": {}})
    groups = rank_groups(document)
    answers = document["answers"]
    for answer in answers[:MAX_ANSWERS]:
        console.print(f"\n{summary.format_answer_title(answer)}", style="bold")
        console.print(_build_table(groups[answer["group"]]))
        _print_reasons(console, answer["sentence"], answer["notes"])
    if len(answers) > MAX_ANSWERS:
        console.print(f"\n{len(answers) - MAX_ANSWERS} more workload points are in the report.")
    for choice in list_choice_reasons(document)[:MAX_ANSWERS]:
        if choice["sentence"] or choice["notes"]:
            console.print()
            _print_reasons(console, f"{choice['workload']}: {choice['sentence']}", choice["notes"])
    _print_problems(console, document)
    _print_headline(console, document)
    console.print(
        f"\nResults: {directory / 'results.csv'}\nReport:  {directory / 'report.html'}",
        soft_wrap=True,
    )


def _print_reasons(console: Console, sentence: str, notes: list[str], style: str = "") -> None:
    console.print(sentence, style=style)
    for note in notes:
        console.print(f"  {note}", style="dim")


def _print_headline(console: Console, document: Document) -> None:
    headline = build_headline(document)
    console.print()
    _print_reasons(console, headline.sentence, headline.notes, style="bold")
    header, rows = tabulate_headline(headline, document)
    table = _create_table()
    for index, title in enumerate(header):  # two names, then figures
        table.add_column(title, justify="left" if index < 2 else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    if rows:
        console.print(table)
    if headline.omitted_point_count:
        console.print(f"The report has {format_count(headline.omitted_point_count, 'more point')}.")


def _print_problems(console: Console, document: Document) -> None:
    lines = [
        f"{cell['status']}: {cell['model']}, {cell['variant_label']}: {cell['reason']}"
        for cell in document["cells"]
        if cell["status"] != "ok"
    ]
    for name, dataset in document["datasets"].items():
        lines += [f"{name}: skipped {n} records ({why})" for why, n in dataset["skipped"].items()]
    if lines:
        console.print()
    for line, count in sorted(Counter(lines).items())[:MAX_ROWS]:
        console.print(line + (f" ({count} cells)" if count > 1 else ""), soft_wrap=True)
    if len(set(lines)) > MAX_ROWS:
        console.print(f"{len(set(lines)) - MAX_ROWS} more such lines are in the report.")
