"""Which cell of a sweep's results is shipped."""

import shlex
from typing import Any

from gensweep.analysis.document import Document
from gensweep.core.errors import UserError, suggest_choice

MAX_LISTED_CELLS = 20


def select_cell(
    document: Document, workload: str | None, model: str | None, cell_id: str | None
) -> int:
    """The index of the cell named `cell_id`, or else of the one winner among those that match."""
    cells, labels = document["cells"], {a["group"]: a["workload"] for a in document["answers"]}
    points = [labels[detail["group"]] for detail in document["details"]]
    indexes = list(range(len(cells)))
    filters = {
        "--cell": (cell_id, [[cell["cell_id"]] for cell in cells]),
        "--model": (model, [[cell["model"]] for cell in cells]),
        "--workload": (workload, [[c["workload"], p] for c, p in zip(cells, points, strict=True)]),
    }
    for flag, (value, names) in filters.items():
        if value is not None:
            choices = list(dict.fromkeys(name for index in indexes for name in names[index]))
            if value not in choices:
                hint = suggest_choice(value, choices)
                if len(choices) > MAX_LISTED_CELLS:
                    hint = f"See the {flag[2:]} column of results.csv.".replace("cell", "cell_id")
                raise UserError(f"{flag} {value} matches no cell of these results. {hint}")
            indexes = [index for index in indexes if value in names[index]]
    if cell_id:
        cell = cells[indexes[0]]
        if cell["status"] != "ok":
            raise UserError(
                f"cell {cell_id} is {cell['status']}, so it cannot run: {cell['reason']}"
            )
        return indexes[0]

    decided = {points[index] for index in indexes if cells[index].get("chosen")}
    winners = [
        index
        for index in indexes
        if cells[index].get("chosen" if points[index] in decided else "recommended")
        and cells[index]["quality_gate"] != "fail"
    ]
    if any(document["models"][cells[i]["model"]].get("weights") == "random" for i in winners):
        raise UserError(
            "a winner has random weights, so it would write noise. Name another with --model or, "
            "to ship it regardless, name it:"
            + _join_lines([_describe_winner(cells[index], points[index]) for index in winners])
        )
    if len(winners) == 1:
        return winners[0]
    if winners:
        lines = [_describe_winner(cells[index], points[index]) for index in winners]
        raise UserError(f"these results have {len(winners)} winners. Name one:{_join_lines(lines)}")
    timed = [cells[index] for index in indexes if cells[index]["status"] == "ok"]
    if not timed:
        raise UserError("no cell could run, so there is none to ship. The report has the reasons.")
    raise UserError(
        "no cell meets its quality gate and limits. To ship one regardless, name it:"
        + _join_lines(list(map(_describe_rejected, timed)))
    )


def _describe_winner(cell: dict[str, Any], point: str) -> str:
    flags = shlex.join(["--workload", point, "--model", cell["model"]])
    return f"{flags}  ({cell['variant_label']}, or --cell {cell['cell_id']})"


def _describe_rejected(cell: dict[str, Any]) -> str:
    name = f"{cell['model']}, {cell['variant_label']}, {cell['workload_label']}"
    return f"--cell {cell['cell_id']}  ({name}: {cell['why_not']})"


def _join_lines(lines: list[str]) -> str:
    if len(lines) > MAX_LISTED_CELLS:
        lines = [*lines[:MAX_LISTED_CELLS], f"and {len(lines) - MAX_LISTED_CELLS:,} more"]
    return "".join(f"\n  {line}" for line in lines)
