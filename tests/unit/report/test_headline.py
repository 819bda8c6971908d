"""One answer for the whole sweep."""

import pytest

import synthetic_results as synthetic
from gensweep.report.headline import build_headline
from report_examples import build_choice_document, set_winner


def build_grid_document(select_winner, batch_sizes=(1, 4, 16)):
    """`select_winner(prompt_tokens, batch_size)` names each point's winner."""
    workloads = synthetic.make_grid((64, 256), (16,), batch_sizes)
    document = synthetic.build(variants=synthetic.VARIANTS[:3], workloads=workloads)
    for answer, workload in zip(document["answers"], workloads, strict=True):
        set_winner(
            document, answer, select_winner(workload["prompt_tokens"], workload["batch_size"])
        )
    return document


def test_points_that_share_a_winner_are_one_answer():
    headline = build_headline(synthetic.build(workloads=[synthetic.CHAT, *synthetic.make_grid()]))
    assert (headline.sentence, headline.notes) == ("Use onnx int8 for chat and grid.", [])
    assert [len(winner.points) for winner in headline.winners] == [9]
    assert (len(headline.shown_cells), headline.omitted_point_count) == (5, 4)


@pytest.mark.parametrize("batch_sizes", [(1, 4, 16), (1, 16, 4)])
def test_a_change_along_one_axis_is_stated_once(batch_sizes):
    headline = build_headline(
        build_grid_document(lambda _, size: "onnx int8" if size < 16 else "base fp32", batch_sizes)
    )
    assert headline.sentence == (
        "Use onnx int8 for grid (batch_size=1 or 4). Use base fp32 for grid (batch_size=16)."
    )
    assert headline.notes == [
        "In grid, the winner changes from onnx int8 at batch_size=4 to base fp32 at batch_size=16."
    ]


def test_a_region_that_is_no_product_of_axes_is_counted():
    headline = build_headline(
        build_grid_document(lambda *point: None if point == (256, 16) else "onnx int8")
    )
    assert headline.sentence == (
        "Use onnx int8 for 5 of 6 points of grid. "
        "There is no answer for grid (prompt_tokens=256, batch_size=16)."
    )
    assert headline.notes[0] == (
        "In grid with new_tokens=16 batch_size=16, the winner changes "
        "from onnx int8 at prompt_tokens=64 to none at prompt_tokens=256."
    )


def test_a_batch_size_that_the_label_lacks_is_stated():
    headline = build_headline(synthetic.build(workloads=[synthetic.CHAT | {"batch_size": 8}]))
    assert headline.sentence.startswith("Use onnx int8 at batch size 8 for chat.")


def test_a_choice_is_the_answer_over_all_models():
    headline = build_headline(build_choice_document())
    assert headline.sentence.startswith(
        "Use small with onnx int8 for chat. It scores 86.0% on your"
    )
    assert headline.sentence.endswith("and costs 0.0500 per 1,000 requests.")
    assert len(headline.winners) == 1


def test_no_model_is_recommended_when_none_reaches_the_minimum_score():
    document = build_choice_document()
    document["choices"][0].update(cell=None, settled=False, candidates=[])
    assert build_headline(document).sentence == "There is no answer for chat."


def test_without_task_scores_each_model_has_its_own_answer():
    document = build_choice_document()
    document["choices"][0].update(cell=None, min_task_score=None, sentence="Add a metric.")
    for cell in document["cells"]:
        cell["task_score"] = None
    headline = build_headline(document)
    assert [winner.name for winner in headline.winners] == [
        f"{model} with onnx int8" for model in ("tiny", "small", "old", "large")
    ]
    assert headline.sentence.startswith("For chat, each model has its own answer. Use tiny with")
    assert headline.notes == ["Add a metric."]


@pytest.mark.parametrize(
    ("outcome", "remarks"),
    [("ruled_out", []), ("tied", ["tied with onnx fp32"]), ("unsettled", ["unsettled"])],
)
def test_a_rival_qualifies_the_answer(outcome, remarks):
    document = synthetic.build()
    document["answers"][0]["rivals"] = [{"cell": 1, "outcome": outcome, "reason": ""}]
    headline = build_headline(document)
    assert headline.winners[0].points[0].remarks == remarks
    assert ("unsettled" in headline.sentence) == (outcome == "unsettled")
