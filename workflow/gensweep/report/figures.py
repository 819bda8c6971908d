"""A cell's figures as every report shows them: the user's terms first, then the engine's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gensweep.core.formatting import (
    format_count,
    format_interval,
    format_number,
    format_percent,
    format_ratio,
)
from gensweep.report.summary import describe_confirmation

type Cell = dict[str, Any]


@dataclass(frozen=True)
class Metric:
    """A column of results.csv, with the words that explain it."""

    column: str
    title: str
    meaning: str
    format_value: Callable[[Any], str]
    describe_value: Callable[[Cell], str] | None = None  # default: its 95% interval

    def get_value(self, cell: Cell) -> str:
        """Blank if it was not measured."""
        value = cell.get(self.column)
        return "" if value is None else self.format_value(value)

    def get_remark(self, cell: Cell) -> str:
        """What qualifies the value."""
        if self.describe_value:
            return self.describe_value(cell) if self.get_value(cell) else ""
        stem = self.column.removesuffix("_agreement")
        return format_interval(cell.get(f"{stem}_low"), cell.get(f"{stem}_high"), self.format_value)


def format_duration(milliseconds: float) -> str:
    """In seconds from 1,000 ms."""
    if milliseconds < 1000:
        return f"{format_number(milliseconds)} ms"
    return f"{format_number(milliseconds / 1000)} s"


def _describe_speedup(cell: Cell) -> str:
    if confirmation := describe_confirmation(cell):
        return f"confirmed: {confirmation}"
    return "this is the baseline" if cell["baseline"] else "not confirmed"


def _describe_token_time(cell: Cell) -> str:
    return f"then {format_duration(cell['tpot_ms'])} a token" if cell["tpot_ms"] else ""


def _describe_artifact(cell: Cell) -> str:
    return f"{_format_memory(cell['artifact_mb'])} on disk" if cell["artifact_mb"] else ""


def _format_memory(megabytes: float) -> str:
    return f"{format_number(megabytes)} MB"


USER_METRICS = (
    Metric("task_score", "Task score", "against your references", format_percent),
    Metric("concurrency", "Load", "served at once", lambda users: format_count(users, "user")),
    Metric("request_rate", "Request rate", "arrivals a second", format_number),
    Metric("latency_ms", "Latency", "median, to the last token", format_duration),
    Metric("ttft_ms", "First token", "median wait", format_duration, _describe_token_time),
    Metric("cost_per_1k_requests", "Cost per 1,000 requests", "at your price", format_number),
    Metric("requests_per_s", "Replies/s", "throughput", format_number),
    Metric("refresh_s", "Refresh, s", "from a new adapter to a ready engine", format_number),
    Metric("amortized_requests_per_s", "Amortized replies/s", "counting refreshes", format_number),
    Metric("speedup", "Speedup", "over the model's baseline", format_ratio, _describe_speedup),
)
ENGINE_METRICS = (
    Metric("tokens_per_s", "Tokens/s", "output over wall time", format_number),
    Metric("top1_agreement", "Top-1 agreement", "with the source model", format_percent),
    Metric("logprob_error_mean", "Log-probability error", "mean, in nats", format_number),
    Metric("peak_vram_mb", "GPU memory", "at its peak", _format_memory, lambda c: c.get("gpu", "")),
    Metric("energy_j_per_token", "Joules per token", "of the whole GPU", format_number),
    Metric("bandwidth_share", "Bandwidth used", "of the memory's, decoding", format_percent),
    Metric("peak_rss_mb", "Memory", "at its peak", _format_memory, _describe_artifact),
    Metric("cost_per_million_tokens", "Token cost", "per million", format_number),
)


def select_metrics(metrics: tuple[Metric, ...], cells: list[Cell]) -> list[Metric]:
    """Those that some cell has a value for."""
    return [metric for metric in metrics if any(metric.get_value(cell) for cell in cells)]


def describe_variant(cell: Cell) -> str:
    """What a variant's name stands for, and whether its outputs were checked."""
    scheme = f" ({cell['scheme']})" if cell["scheme"] else ""
    speculation = f", speculating with {cell['speculate']}" if cell["speculate"] else ""
    quality = "pass the quality gate" if cell["quality_gate"] == "pass" else "were not checked"
    settings = f"Engine {cell['engine']}, precision {cell['precision']}{scheme}{speculation}"
    return f"{settings}. Its outputs {quality}."


def list_outcomes(cell: Cell, is_capacity: bool) -> list[str]:
    """Predicates for what a user gets from `cell`: task score, load, latency and cost."""
    outcomes = []
    if cell["task_score"] is not None:
        outcomes.append(f"scores {format_percent(cell['task_score'])} on your task")
    if users := cell.get("concurrency"):
        outcomes.append(f"{'holds' if is_capacity else 'serves'} {format_count(users, 'user')}")
    elif rate := cell.get("request_rate"):
        outcomes.append(f"{'holds' if is_capacity else 'serves'} {rate:g} requests a second")
    outcomes.append(f"replies in {format_duration(cell['latency_ms'])}")
    if (cost := cell.get("cost_per_1k_requests")) is not None:
        outcomes.append(f"costs {format_number(cost)} per 1,000 requests")
    return outcomes
