"""A cell's figures and a workload's limits, as phrases of an answer."""

from collections.abc import Callable, Mapping
from typing import Any

from gensweep.core.formatting import format_count, format_number

MAX_NAMED = 5  # rivals that get a note each
_FORMATTERS: dict[str, Callable[[Any], str]] = {
    "tokens_per_s": lambda value: f"{value:.1f} tokens/s",
    "cost_per_1k_requests": lambda value: f"a cost of {format_number(value)} per 1,000 requests",
    "latency_ms": lambda value: f"{format_number(value)} ms a request",
    "requests_per_s": lambda value: f"{format_number(value)} requests a second",
    "amortized_tokens_per_s": lambda value: f"{value:.1f} tokens/s with refreshes",
    "amortized_requests_per_s": (
        lambda value: f"{format_number(value)} requests a second with refreshes"
    ),
    "request_rate": lambda value: f"a capacity of {value:g} requests a second",
    "concurrency": lambda value: f"a capacity of {format_count(value, 'user')}",
}


def format_figure(cell: Mapping[str, Any], column: str) -> str:
    """The column's value with its unit; empty if it was not measured."""
    return _FORMATTERS[column](cell[column]) if cell.get(column) else ""


def format_limits(constraints: Mapping[str, float], min_task_score: float | None) -> str:
    """The limits under their names in the config; empty if there are none."""
    limits = [f"task score ≥ {min_task_score:g}"] if min_task_score else []
    return " and ".join(limits + [f"{name} ≤ {limit:g}" for name, limit in constraints.items()])


def join_facts(facts: list[str], limits: str) -> str:
    """The end of an answer's sentence, and the limits that the answer meets."""
    return f"{', '.join(facts)}.{limits and f' It meets {limits}.'}"
