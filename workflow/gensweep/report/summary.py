"""What the page, the Markdown summary and the terminal all say about a sweep."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from gensweep.analysis.document import Answer, Document
from gensweep.core.formatting import (
    format_count,
    format_interval,
    format_number,
    format_ratio,
)

SCOPE = (
    "Unless a workload sets a load, figures are for static batches, with no request queue. "
    "Tokens/s is output tokens ÷ wall time, prefill included. Intervals are 95%."
)
# A terminal, and a comment on GitHub, have no room for more.
MAX_ANSWERS = 12
MAX_ROWS = 12
_CAUTIONS = {
    "disturbed": "other load disturbed the timing",
    "slowing": "later passes were clearly slower than earlier ones",
    "other hardware": "most of this sweep ran on another kind of machine",
}


@dataclass(frozen=True)
class Problem:
    """Cells of one variant that did not run, for one reason."""

    status: str
    model: str
    variant: str
    workloads: str
    reason: str


def describe_confirmation(cell: dict[str, Any]) -> str:
    """The speedup in paired rounds with its interval, or nothing."""
    span = format_interval(cell["speedup_low"], cell["speedup_high"], format_ratio)
    return span and f"{format_ratio(cell.get('confirmed_speedup') or cell['speedup'])} ({span})"


def list_cell_flags(document: Document) -> list[list[str]]:
    """For each cell, the reasons to read its timing with care."""
    machines = Counter((c.get("run"), c["hardware"]) for c in document["cells"] if c["hardware"])
    usual = dict(reversed([machine for machine, _ in machines.most_common()]))  # by run
    return [
        [flag for flag in ("disturbed", "slowing") if cell[flag]]
        + (["other hardware"] if cell["hardware"] not in (None, usual.get(cell.get("run"))) else [])
        for cell in document["cells"]
    ]


def rank_groups(document: Document) -> dict[str, list[dict[str, Any]]]:
    """The cells behind each answer, fastest first, each with its `flags` and `roles`."""
    groups = defaultdict(list)
    # With one model, its recommended cell is always the chosen one.
    has_rivals = any(len(choice["groups"]) > 1 for choice in document.get("choices", []))
    roles = ("chosen", "recommended") if has_rivals else ("recommended",)
    flagged = zip(document["cells"], document["details"], list_cell_flags(document), strict=True)
    for cell, detail, flags in sorted(
        flagged,
        key=lambda one: one[1].get("rank_key", [0, one[0]["tokens_per_s"] or 0]),
        reverse=True,
    ):
        groups[detail["group"]].append(
            cell | {"flags": flags, "roles": list(filter(cell.get, roles))}
        )
    return groups


def format_answer_title(answer: Answer) -> str:
    """Its model and its workload point."""
    return f"{format_model_name(answer)} · {answer['workload']}"


def format_model_name(answer: Answer) -> str:
    """With its run, in merged results."""
    return answer["model"] + (f" on {answer['run']}" if "run" in answer else "")


def select_leaders(ranked: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first few, with the recommended cell and the baselines wherever they stand."""
    return [c for n, c in enumerate(ranked) if n < MAX_ROWS or c["recommended"] or c["baseline"]]


def list_warnings(document: Document) -> list[str]:
    """What a reader must know before trusting the answers."""
    flagged = Counter(flag for flags in list_cell_flags(document) for flag in flags)
    failed = sum(cell["status"] == "failed" for cell in document["cells"])
    lines = (
        [f"{format_count(failed, 'cell')} failed, and took no part in the answers."]
        if failed
        else []
    )
    lines += [
        f"{format_count(n, 'cell')} marked {flag}: {_CAUTIONS[flag]}."
        for flag, n in flagged.items()
    ]
    for name, dataset in document["datasets"].items():
        for reason, skipped in dataset["skipped"].items():
            lines.append(f"Dataset {name}: {format_count(skipped, 'record')} skipped ({reason}).")
    return lines


def describe_run(document: Document) -> str:
    """How many cells there are and how they ended; where; when."""
    hardware = dict.fromkeys(machine["hardware"] for machine in document["machines"])
    created = datetime.fromisoformat(document["created_at"])
    return " · ".join([_count_statuses(document), *hardware, f"{created:%Y-%m-%d %H:%M %Z}"])


def _count_statuses(document: Document) -> str:
    statuses = Counter(cell["status"] for cell in document["cells"])
    total = format_count(statuses.total(), "cell")
    if set(statuses) <= {"ok"}:
        return total
    return f"{total}: " + ", ".join(f"{n:,} {status}" for status, n in statuses.most_common())


def list_problems(document: Document) -> list[Problem]:
    """Failed cells, then unsupported ones."""
    workloads = defaultdict(list)
    for cell in document["cells"]:
        if cell["status"] != "ok":
            key = (cell["status"], cell["model"], cell["variant_label"], cell["reason"] or "")
            workloads[key].append(cell["workload_label"])
    return [
        Problem(status, model, variant, _join_first_labels(labels), reason)
        for (status, model, variant, reason), labels in sorted(workloads.items())
    ]


def format_property(value: object) -> str:
    """A property of a machine, model or dataset, on one line."""
    match value:
        case dict():
            return (
                ", ".join(f"{key}: {format_property(item)}" for key, item in value.items())
                or "none"
            )
        case list():
            return ", ".join(map(format_property, value)) or "none"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return format_number(value)
    return "" if value is None else str(value)


def _join_first_labels(labels: list[str]) -> str:
    return "; ".join(labels[:3]) + (f"; and {len(labels) - 3:,} more" if labels[3:] else "")
