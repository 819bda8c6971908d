import pytest

from gensweep.core.errors import UserError
from gensweep.ship.selection import select_cell


def make_document(*cells):
    """Each cell is its id, model, workload label and other columns."""
    defaults = {"status": "ok", "quality_gate": "pass", "recommended": False, "why_not": "slow"}
    rows = [
        defaults
        | {"cell_id": cell_id, "model": model, "variant_label": "v", "workload_label": label}
        | {"workload": label.split()[0], **columns}
        for cell_id, model, label, columns in cells
    ]
    groups = [(row["model"], row["workload_label"]) for row in rows]
    return {
        "cells": rows,
        "models": {row["model"]: {"weights": row.get("weights")} for row in rows},
        "details": [{"group": group} for group in groups],
        "answers": [{"group": group, "workload": group[1]} for group in groups],
    }


def select_id(document, workload=None, model=None, cell_id=None):
    return document["cells"][select_cell(document, workload, model, cell_id)]["cell_id"]


RECOMMENDED, CHOSEN = {"recommended": True}, {"recommended": True, "chosen": True}


def test_the_chosen_cell_is_the_default_and_a_model_gets_its_own_winner():
    document = make_document(
        ("a", "small", "w", RECOMMENDED), ("b", "large", "w", {}), ("c", "large", "w", CHOSEN)
    )
    assert (select_id(document), select_id(document, model="small")) == ("c", "a")


def test_random_weights_are_shipped_only_by_name():
    document = make_document(("a", "m", "w", RECOMMENDED | {"weights": "random"}))
    with pytest.raises(UserError, match=r"(?s)random weights.*--cell a"):
        select_id(document)
    assert select_id(document, cell_id="a") == "a"


def test_several_winners_are_listed_with_flags_that_select_each():
    document = make_document(
        ("a", "small", "w top_k=1", RECOMMENDED),
        ("b", "large", "w top_k=1", RECOMMENDED),
        ("c", "large", "w top_k=2", CHOSEN),
    )
    with pytest.raises(UserError, match="3 winners") as error:
        select_id(document, workload="w")
    assert "--workload 'w top_k=1' --model large" in str(error.value)
    assert select_id(document, "w top_k=1", "large") == "b"
    assert select_id(document, "w top_k=2") == "c"


def test_a_cell_that_failed_the_gate_is_shipped_only_by_name():
    document = make_document(("a", "m", "w", {"quality_gate": "fail", "why_not": "top-1 0.5"}))
    with pytest.raises(UserError, match=r"--cell a .*top-1 0\.5"):
        select_id(document, "w", "m")
    assert select_id(document, cell_id="a") == "a"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "smal"}, "Did you mean 'small'"),
        ({"cell_id": "z"}, "--cell z matches no cell"),
        ({"cell_id": "a", "model": "large"}, "--model large matches no cell"),
        ({"cell_id": "b"}, "cell b is failed, so it cannot run: crashed"),
        ({"model": "large"}, "no cell could run"),
    ],
)
def test_a_name_that_gives_no_timed_cell_is_refused(arguments, message):
    failed = {"status": "failed", "reason": "crashed"}
    document = make_document(("a", "small", "w", RECOMMENDED), ("b", "large", "w", failed))
    with pytest.raises(UserError, match=message):
        select_id(document, **arguments)
