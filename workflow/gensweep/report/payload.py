"""The data that the page's scripts draw from: what they show of results.json, and no more."""

import math
from collections import defaultdict
from dataclasses import fields
from typing import Any

from gensweep.analysis.document import Detail, Document
from gensweep.core.columns import Row
from gensweep.report.headline import list_cell_names
from gensweep.report.ship_command import format_ship_command
from gensweep.report.summary import format_model_name, list_cell_flags
from gensweep.report.texts import TextSelector

# Shared evenly between the cells, so that the largest sweep's report can still be mailed.
MAX_CALLS = 100_000
MAX_CELL_CALLS = 300

_CALL_COLUMNS = ("phase", "started_s", "tokens_per_s", "latency_ms", "other_load", "disturbed")
_CHOICE_KEYS = (
    *("groups", "column", "min_task_score", "cell", "candidates", "pareto"),
    *("disagreements", "disagreement_count"),
)


def build_payload(document: Document) -> dict[str, Any]:
    """Cells are lists in the order of `columns`; `details` runs parallel to them."""
    cells = document["cells"]
    meanings = {column.name: column.metadata["meaning"] for column in fields(Row)}
    filled = {key for cell in cells for key, value in cell.items() if value is not None}
    settings = sorted(filled - set(meanings))
    columns = [column for column in [*meanings, *settings] if column in filled]
    selector = TextSelector(document)
    return {
        "columns": columns,
        "meanings": meanings,
        "settings": settings,
        "cells": [[_replace_non_finite(cell.get(column)) for column in columns] for cell in cells],
        "details": _select_details(document, selector),
        "texts": list(selector.indices),
        "answers": [
            {"group": one["group"], "model": format_model_name(one), "workload": one["workload"]}
            for one in document["answers"]
        ],
        "choices": [
            {key: value for key, value in choice.items() if key in _CHOICE_KEYS}
            for choice in document.get("choices", [])
        ],
        "callColumns": _CALL_COLUMNS,
        "minTop1": document["min_top1"],
    }


def _select_details(document: Document, selector: TextSelector) -> list[dict[str, Any]]:
    calls = _group_calls(document["samples"])
    call_limit = max(1, min(MAX_CELL_CALLS, MAX_CALLS // max(1, len(document["cells"]))))
    rows = zip(
        document["cells"],
        document["details"],
        list_cell_names(document),
        list_cell_flags(document),
        strict=True,
    )
    return [
        {
            "name": name,
            "shipCommand": format_ship_command(document, cell),
            "group": detail["group"],
            "baseline": detail["baseline"],
            "grid": detail["grid"],
            **_describe_load(detail),
            "flags": flags,
            "texts": selector.select_texts(detail),
            "calls": [
                list(map(_replace_non_finite, call))
                for call in _downsample_calls(calls[detail["cell_id"]], call_limit)
            ]
            # Under load, one request's rate says nothing of the server's.
            if "load_curve" not in detail
            else [],
            "callCount": len(calls[detail["cell_id"]]),
            "confirmRates": list(map(_replace_non_finite, detail.get("confirm_tokens_per_s", []))),
        }
        for cell, detail, name, flags in rows
    ]


def _describe_load(detail: Detail) -> dict[str, Any]:
    if "load_curve" not in detail:
        return {}
    users, rate = detail["point"]["concurrency"], detail["point"]["request_rate"]
    return {
        "curve": detail["load_curve"],
        "constraints": detail["constraints"],
        "isSearch": "search" in (users, rate),
        "loadUnit": "Users" if users else "Requests a second",
    }


def _group_calls(samples: dict[str, list[Any]]) -> dict[str, list[list[Any]]]:
    """Confirm rounds are left out: they ran in other processes, on other clocks."""
    calls = defaultdict(list)
    columns = (samples.get(column, []) for column in ("cell_id", *_CALL_COLUMNS))
    for cell_id, *call in zip(*columns, strict=True):
        if call[0] not in ("confirm", "search"):
            calls[cell_id].append(call)
    return calls


def _downsample_calls(calls: list[list[Any]], limit: int) -> list[list[Any]]:
    """Every nth timed call, and every call that is marked in the chart."""
    step = math.ceil(len(calls) / limit)
    return [
        call
        for index, call in enumerate(calls)
        if index % step == 0 or call[0] != "timed" or call[-1]
    ]


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
