"""`task_score`: how close an output is to the dataset's reference, from 0 to 1."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial

from gensweep.data.metrics.custom import load_custom_metric
from gensweep.data.metrics.final_number import score_final_number
from gensweep.data.metrics.json_match import score_json_match
from gensweep.data.metrics.label import score_label
from gensweep.data.metrics.reasoning import extract_answer, is_reasoning_unfinished
from gensweep.data.metrics.sql import QueryRunner, score_execution
from gensweep.data.record import Record


def _score_exact_match(reference: str, output: str) -> float:
    return float(output.strip() == reference.strip())


def _score_chrf(reference: str, output: str) -> float:
    from sacrebleu.metrics.chrf import CHRF

    return float(CHRF().sentence_score(output, [reference]).score) / 100


# The metrics that need only (reference, output).
_TEXT_METRICS: dict[str, Callable[[str, str], float | None]] = {
    "exact_match": _score_exact_match,
    "chrf": _score_chrf,
    "final_number": score_final_number,
    "json_match": score_json_match,
}


def is_valid_reference(metric: str | None, reference: str) -> bool:
    """Whether `reference` holds what the metric compares: a number, JSON or any text."""
    answer = extract_answer(reference)
    if metric in ("final_number", "json_match"):
        return _TEXT_METRICS[metric](answer, "") is not None
    return bool(answer.strip())


def _score_builtin(
    metric: str, runner: QueryRunner, record: Record, reference: str | None, output: str
) -> float | None:
    assert reference is not None
    if metric == "label":
        return score_label(reference, output, record.labels or [])
    if metric == "sql_execution":
        assert record.database, f"record {record.id} was not sampled for sql_execution"
        return score_execution(runner, record.database, reference, output)
    return _TEXT_METRICS[metric](reference, output)


def compute_task_scores(
    metric: str, pairs: list[tuple[Record, str]], prompt_texts: Sequence[str] | None = None
) -> list[float | None]:
    """A score per (record, output), of the answer after any thinking block.

    None where the record has no usable reference. `prompt_texts` has each pair's rendered prompt,
    without which a block that the chat template opened and the output never closed is not seen.
    """
    scores: list[float | None] = []
    with closing(QueryRunner()) as runner:
        custom = load_custom_metric(metric) if ":" in metric else None
        compute_score = custom.compute_score if custom else partial(_score_builtin, metric, runner)
        needs_reference = custom is None or "reference" in custom.parameters
        for (record, output), prompt in zip(pairs, prompt_texts or [""] * len(pairs), strict=True):
            reference = record.reference and extract_answer(record.reference)
            if reference is None and needs_reference:
                scores.append(None)
            elif is_reasoning_unfinished(prompt, output):
                # A reference that fails has no score under any output, so variants stay paired.
                is_scored = custom or compute_score(record, reference, "") is not None
                scores.append(0.0 if is_scored else None)
            else:
                scores.append(compute_score(record, reference, extract_answer(output)))
    return scores
