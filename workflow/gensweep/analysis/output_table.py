"""outputs.csv: what each cell wrote for each record, beside the record's own columns."""

from collections.abc import Iterator
from typing import Any

from gensweep.analysis.document import DatasetRecord, Detail, Document, list_record_outputs

CELL_COLUMNS = ("cell_id", "model", "variant_label", "workload_label")
OUTPUT_COLUMNS = ("record", "timed", "output", "score", "finish_reason")


def _list_records(document: Document, detail: Detail) -> list[DatasetRecord]:
    """Older results have only each prompt and its reference."""
    if "record_set" in detail:
        return document["record_sets"][detail["record_set"]]
    return [
        {
            "id": -1,
            "user_text": prompt["text"],
            "reference": prompt["reference"],
            "columns": {"prompt": prompt["text"], "reference": prompt["reference"] or ""},
        }
        for prompt in document["prompt_sets"][detail["prompt_set"]]
    ]


def build_output_table(document: Document) -> tuple[list[str], Iterator[list[Any]]]:
    """The header and the rows. A record's column that has the name of ours gets a prefix."""
    sources = [
        (cell, detail, _list_records(document, detail))
        for cell, detail in zip(document["cells"], document["details"], strict=True)
        if "outputs" in detail and not detail["grid"]
    ]
    distinct = {id(records): records for *_, records in sources}.values()
    names = list({name: None for own in distinct for one in own for name in one["columns"]})
    header = [*CELL_COLUMNS, *OUTPUT_COLUMNS]
    for name in names:
        unique = name
        while unique in header or (unique != name and unique in names):
            unique = f"record_{unique}"
        header.append(unique)
    rows = (
        [
            *(cell[column] for column in CELL_COLUMNS),
            records[index]["id"] + 1 or None,
            "prompt" in output,
            *map(output.get, ("text", "score", "finish_reason")),
            *map(records[index]["columns"].get, names),
        ]
        for cell, detail, records in sources
        for index, output in sorted(list_record_outputs(detail), key=lambda p: records[p[0]]["id"])
    )
    return header, rows
