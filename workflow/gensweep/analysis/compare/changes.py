"""How each column of a cell moved between two sweeps."""

from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from gensweep.analysis.compare.findings import Change
from gensweep.analysis.compare.noise import (
    SOURCES,
    Noise,
    estimate_cell_noise,
    estimate_ratio_interval,
)
from gensweep.analysis.document import Document
from gensweep.analysis.redaction import digest_text

TIMINGS = ("tokens_per_s", "ttft_ms", "latency_ms")
MEMORY = ("peak_rss_mb", "peak_vram_mb")
QUALITY = ("top1_agreement", "task_score")


@dataclass(frozen=True)
class MeasuredCell:
    """One cell of one sweep."""

    row: dict[str, Any]
    measurement: str | None
    scored_tokens: str | None
    noise: dict[str, Noise]  # by timing column
    outputs: list[str]  # their digests
    is_sampled: bool
    weights: list[str | None]  # the digests of the model and its adapter; None if not recorded


def index_cells(document: Document) -> dict[str, MeasuredCell]:
    noises = {column: estimate_cell_noise(document, column) for column in TIMINGS}
    cells: dict[str, MeasuredCell] = {}
    for row, detail in zip(document["cells"], document["details"], strict=True):
        cell_id = row["cell_id"]
        noise = {column: found[cell_id] for column, found in noises.items() if cell_id in found}
        texts = [output["text"] for output in detail.get("outputs", [])]
        model = document["models"].get(row["model"], {})
        measured = MeasuredCell(
            row=row,
            measurement=detail.get("measurement"),
            scored_tokens=detail.get("scored_tokens"),
            noise=noise,
            outputs=texts if document.get("redacted") else list(map(digest_text, texts)),
            is_sampled=bool(detail["point"].get("temperature")),
            weights=[model.get("weights_digest"), model.get("adapter_digest")],
        )
        cells.setdefault(cell_id, measured)
    return cells


def count_changed_outputs(old: MeasuredCell, new: MeasuredCell) -> int:
    """How many of the cell's texts are not the same in both sweeps."""
    return sum(before != after for before, after in zip_longest(old.outputs, new.outputs))


def compute_changes(old: MeasuredCell, new: MeasuredCell) -> dict[str, Change]:
    """Every compared column that either sweep measured."""
    return {
        column: _compute_change(column, old, new)
        for column in (*TIMINGS, *MEMORY, *QUALITY, "kl")
        if old.row.get(column) is not None or new.row.get(column) is not None
    }


def _compute_change(column: str, old: MeasuredCell, new: MeasuredCell) -> Change:
    """Only timings and memory have a ratio, and never across hardware."""
    before, after = old.row.get(column), new.row.get(column)
    comparable = column in TIMINGS + MEMORY and old.row["hardware"] == new.row["hardware"]
    if not comparable or not before or after is None:
        return Change(before, after)
    ratio = after / before
    if column not in old.noise or column not in new.noise or old.measurement == new.measurement:
        return Change(before, after, ratio)
    noises = old.noise[column], new.noise[column]
    weakest = max((noise.source for noise in noises), key=SOURCES.index)
    return Change(before, after, ratio, *estimate_ratio_interval(ratio, *noises), weakest)
