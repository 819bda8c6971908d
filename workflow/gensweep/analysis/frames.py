"""A sweep's results as pandas DataFrames, for notebooks."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_type_hints

import pandas as pd

from gensweep.analysis.document import Answer, Choice, Document, read_document
from gensweep.core.columns import Row, SampleRow

_NULLABLE = {str: "string", int: "Int64", float: "Float64", bool: "boolean"}
_OUTPUT_TYPES = {
    "cell_id": str,
    "prompt": int,
    "prompt_text": str,
    "text": str,
    "tokens": int,
    "finish_reason": str,
    "score": float,
    "reference": str,
    "source_output": str,
}
_ANSWER_TYPES = {
    "model": str,
    "workload": str,
    "cell_id": str,
    "variant_label": str,
    "sentence": str,
    "notes": list,
    "artifact": str,
    "snippet": str,
}
_CHOICE_TYPES = {
    "workload": str,
    "objective": str,
    "cell_id": str,
    "model": str,
    "variant_label": str,
    "settled": bool,
    "sentence": str,
    "notes": list,
}


@dataclass(frozen=True, eq=False)
class Results:
    """Five tables that join on `cell_id`. What was not measured is `pd.NA`."""

    cells: pd.DataFrame  # as results.csv
    samples: pd.DataFrame  # as samples.csv
    outputs: pd.DataFrame  # a row per timed sequence, with its prompt
    answers: pd.DataFrame  # a row per model and workload point
    choices: pd.DataFrame  # a row per workload point: the answer over all models


def load_results(path: str | Path) -> Results:
    """The results in a results directory, a results.json file or a file of its history."""
    document = read_document(path)
    cells = _build_frame(document["cells"], get_type_hints(Row))
    cells["measured_at"] = pd.to_datetime(cells["measured_at"], utc=True, format="ISO8601")
    return Results(
        cells=cells,
        samples=_build_frame(document["samples"], get_type_hints(SampleRow)),
        outputs=_build_frame(_list_outputs(document), _OUTPUT_TYPES),
        answers=_build_answer_frame(document, document["answers"], _ANSWER_TYPES),
        choices=_build_answer_frame(document, document.get("choices", []), _CHOICE_TYPES),
    )


def _build_frame(
    data: list[dict[str, Any]] | dict[str, list[Any]], types: dict[str, Any]
) -> pd.DataFrame:
    """Declared columns have their declared type even when empty; any others follow them."""
    found = pd.DataFrame(data, dtype=object)
    others = [name for name in found.columns if name not in types]
    dtypes = {
        name: _NULLABLE.get((get_args(hint) or [hint])[0], "object") for name, hint in types.items()
    }
    declared = found.reindex(columns=list(types)).astype(dtypes)
    return declared.join(found[others].convert_dtypes()) if others else declared


def _list_outputs(document: Document) -> list[dict[str, Any]]:
    rows = []
    for detail in document["details"]:
        prompts = document["prompt_sets"].get(detail.get("prompt_set", ""))
        for output in detail.get("outputs", []):
            row: dict[str, Any] = {"cell_id": detail["cell_id"], **output}
            if prompts:
                prompt = prompts[output["prompt"]]
                row["prompt_text"] = prompt["text"]
                row["reference"] = prompt["reference"]
                row["source_output"] = prompt["source_output"]
            rows.append(row)
    return rows


def _build_answer_frame(
    document: Document, answers: list[Answer] | list[Choice], types: dict[str, Any]
) -> pd.DataFrame:
    rows = []
    for answer in answers:
        cell = {} if answer["cell"] is None else document["cells"][answer["cell"]]
        known = {**cell, **answer}
        rows.append({name: known.get(name) for name in types})
    return _build_frame(rows, types)
