"""The prompts, records and outputs in results.json."""

from itertools import zip_longest
from typing import Any

from gensweep.analysis import document
from gensweep.analysis.result import Result
from gensweep.analysis.survey import Survey
from gensweep.core.records import Output, Prompt
from gensweep.data import tokenizer
from gensweep.data.record import Record, Sample
from gensweep.data.stop_strings import decode_until_stop


def _read_timed_records(result: Result, survey: Survey) -> list[Record]:
    sample = result.trial.sample
    return survey.read(sample, Sample).records if sample else []


def _get_record_set_key(result: Result) -> str | None:
    """The untimed records' key also digests the settings that draw the timed ones."""
    sample = (result.cell.untimed or result.trial).sample
    return sample.name if sample else None


def describe_record_sets(
    results: list[Result], survey: Survey
) -> dict[str, list[document.DatasetRecord]]:
    """The records behind the timed `results`."""
    record_sets: dict[str, list[document.DatasetRecord]] = {}
    for result in results:
        if (key := _get_record_set_key(result)) and key not in record_sets:
            untimed = result.cell.untimed and result.cell.untimed.sample
            records = _read_timed_records(result, survey)
            records = records + (survey.read(untimed, Sample).records if untimed else [])
            record_sets[key] = [
                {
                    "id": r.id,
                    "user_text": r.user_text,
                    "reference": r.reference,
                    "columns": r.columns,
                }
                for r in records
            ]
    return record_sets


def add_outputs(detail: document.Detail, result: Result, survey: Survey) -> None:
    """Give a timed cell's `detail` its outputs, with their scores."""

    def describe_output(output: Output) -> Any:
        entry = result.cell.runner.target.tokenizer
        return {
            "text": decode_until_stop(entry, output.tokens, result.trial.stop),
            "tokens": len(output.tokens),
            "finish_reason": "length" if result.is_cut_off(output) else "stop",
        }

    detail["outputs"] = [
        {"prompt": output.prompt} | describe_output(output) | {"score": score}
        for output, score in zip_longest(result.timing.outputs, result.output_scores)
    ]
    if key := _get_record_set_key(result):
        detail["record_set"] = key
    if scoring := result.scoring:
        timed_count = len(_read_timed_records(result, survey))
        detail["untimed_outputs"] = [
            {"record": timed_count + output.prompt} | describe_output(output) | {"score": score}
            for output, score in zip_longest(scoring.outputs, scoring.task_scores)
        ]


def describe_prompts(results: list[Result], survey: Survey) -> list[document.Prompt]:
    """The prompt set that `results` share."""
    trial, tokenizer_entry = results[0].trial, results[0].cell.runner.target.tokenizer
    records = _read_timed_records(results[0], survey)
    pairs = (pair for result in results for pair in result.source_outputs.items())
    longest = dict(sorted(pairs, key=lambda pair: len(pair[1])))
    source_outputs = {
        record: tokenizer.decode_tokens(tokenizer_entry, t) for record, t in longest.items()
    }
    return [
        {
            "text": prompt.text,
            "user_text": records[index].user_text if records else prompt.text,
            "tokens": len(prompt.tokens),
            "reference": records[index].reference if records else None,
            "source_output": source_outputs.get(prompt.record),
        }
        for index, prompt in enumerate(survey.read(trial.prompts, list[Prompt]))
    ]
