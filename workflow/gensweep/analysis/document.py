"""The shape of results.json, and reading it back."""

import json
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from gensweep.core.errors import UserError

FORMAT = 1
Outcome = Literal["ruled_out", "tied", "unsettled"]
ObjectiveName = Literal["cost", "latency", "throughput"]


class Output(TypedDict):
    """One generated sequence."""

    prompt: int  # a position in the cell's prompt set
    text: str
    tokens: int
    finish_reason: NotRequired[str]  # `stop` or `length`
    score: NotRequired[float | None]  # against the record's reference, where there is a metric


class UntimedOutput(TypedDict):
    """One sequence that `score_sample` generated for a record that was not timed."""

    record: int  # an index in the cell's record set
    text: str
    tokens: int
    finish_reason: str
    score: float | None


class DatasetRecord(TypedDict):
    """One record of a dataset, the same for every model."""

    id: int  # its index among the file's records, from 0
    user_text: str  # the last user turn
    reference: str | None
    columns: dict[str, str]  # the record's own fields in the file


class Detail(TypedDict):
    """What results.csv has no room for. A cell that did not run has only the first six keys."""

    cell_id: str
    meaning: dict[str, Any]  # the settings and inputs that `cell_id` digests
    point: dict[str, Any]  # the variant's and the workload's settings at this cell
    group: str  # the `Answer.group` in which the cell competes
    baseline: int | None  # the index in `cells` of the cell it is compared with
    grid: bool  # exact lengths, as opposed to a dataset's prompts
    rank_key: NotRequired[list[float]]  # within its group, more is better; default: tokens/s
    measurement: NotRequired[str]  # names one timing; equal ids mean a reused timing
    prompt_set: NotRequired[str]  # a key of `Document.prompt_sets`
    outputs: NotRequired[list[Output]]  # one pass over the prompts
    record_set: NotRequired[str]  # a key of `Document.record_sets`; prompt N is its record N
    untimed_outputs: NotRequired[list[UntimedOutput]]
    settings: NotRequired[dict[str, Any]]  # read back from the runtime
    artifact: NotRequired[str]
    load_curve: NotRequired[list[dict[str, Any]]]  # the figures at each load that was run
    constraints: NotRequired[dict[str, float]]  # those that the curve is held against
    scored_tokens: NotRequired[str]  # a digest of the positions behind `top1_agreement`
    confirm_tokens_per_s: NotRequired[list[float]]  # one per round, each in a fresh process
    pass_tokens_per_s: NotRequired[list[float]]  # of the survey's slowest and fastest pass


class Prompt(TypedDict):
    """One prompt as the model saw it."""

    text: str
    user_text: NotRequired[str]  # the last user turn, without chat template or system message
    tokens: int
    reference: str | None  # the dataset's answer
    source_output: str | None  # the source model's greedy output, where a judged cell wrote it


class Rival(TypedDict):
    """A cell that is ahead of the winner, or may be, and why it did not win."""

    cell: int  # its index in `cells`
    outcome: Outcome
    reason: str  # a phrase that names the limit, or the rival's figure


class Goal(TypedDict):
    """What a workload asks of its answer."""

    objective: ObjectiveName
    min_task_score: float | None
    constraints: dict[str, float]


class Answer(TypedDict):
    """The recommendation for one model and workload point."""

    group: str
    model: str
    workload: str  # its label
    cell: int | None  # the recommended cell's index in `cells`
    sentence: str
    notes: list[str]
    artifact: str | None
    snippet: str | None
    goal: NotRequired[Goal]
    run: NotRequired[str]  # after `gensweep merge`: a key of `Document.runs`
    rivals: NotRequired[list[Rival]]  # best first; `notes` already names the first few


class CandidateOutput(TypedDict):
    """What one candidate wrote for a record. Of several rollouts, the first, with their mean."""

    cell: int  # its index in `cells`
    text: str  # cut to 1,000 characters
    score: float


class Disagreement(TypedDict):
    """A record on which the candidates' scores differ."""

    record: int  # as `DatasetRecord.id`
    prompt: str  # the user's own text, cut to 1,000 characters
    reference: str | None
    outputs: list[CandidateOutput]  # chosen first, and each model without a candidate last; ≤ 8


class Choice(TypedDict):
    """The answer over all models, variants and machines for one workload point."""

    workload: str  # its label, as `Answer.workload`
    groups: list[str]  # the `Answer.group` of each model's own answer
    objective: ObjectiveName
    # The column that ranks the candidates, and the chart's x axis. Less is better for
    # `cost_per_1k_requests` and `latency_ms`; more for `requests_per_s`, `concurrency` and
    # `request_rate`.
    column: str
    min_task_score: float | None
    cell: int | None  # the chosen cell's index in `cells`; None if there is no answer
    settled: bool  # False with no answer, or where more records or timings could change it
    sentence: str
    notes: list[str]
    candidates: list[int]  # the cells that each model's answer recommends, best `column` first
    pareto: list[int]  # the candidates that no other beats in both `column` and task score
    rivals: list[Rival]  # other candidates and ruled-out cells, of any model; best first
    disagreements: list[Disagreement]  # at most 20, widest spread of scores first
    disagreement_count: int  # before that cut


class Document(TypedDict):
    """results.json. `details` runs parallel to `cells`."""

    format: int
    runs: NotRequired[dict[str, dict[str, Any]]]  # after `gensweep merge`: each one's config, ...
    redacted: NotRequired[bool]  # written by `gensweep baseline`
    name: str
    created_at: str
    gensweep: str
    config: dict[str, Any]  # resolved, with defaults
    min_top1: float | None  # the gate; None where quality is off
    machines: list[dict[str, Any]]  # each has `hardware`, as in the cells
    versions: dict[str, str]
    packages: NotRequired[dict[str, str]]  # all that was installed
    models: dict[str, dict[str, Any]]  # source, revision, model_type, ...
    datasets: dict[str, dict[str, Any]]  # field, total, sampled, skipped, reference, metric
    answers: list[Answer]
    choices: NotRequired[list[Choice]]  # one per workload point; absent in older results
    cells: list[dict[str, Any]]  # `Row`s, plus a key for any other setting that varies
    details: list[Detail]
    samples: dict[str, list[Any]]  # `SampleRow`s, by column
    prompt_sets: dict[str, list[Prompt]]
    record_sets: NotRequired[dict[str, list[DatasetRecord]]]  # timed records, then untimed ones


def read_goal(config: dict[str, Any], workload: str) -> Goal:
    """The goal of a workload in a resolved config, of this release or an earlier one."""
    settings = config["workloads"][workload]
    return {
        "objective": settings["objective"],
        "min_task_score": settings.get("min_task_score"),
        "constraints": settings["constraints"],
    }


def list_record_outputs(detail: Detail) -> list[tuple[int, Output | UntimedOutput]]:
    """A cell's timed and then untimed outputs, each with its index in the record set."""
    return [
        *((output["prompt"], output) for output in detail.get("outputs", [])),
        *((output["record"], output) for output in detail.get("untimed_outputs", [])),
    ]


def read_document(path: str | Path) -> Document:
    """The results in a results directory or a results.json file."""
    file = Path(path) / "results.json" if Path(path).is_dir() else Path(path)
    try:
        document: Document = json.loads(file.read_bytes())
        version = int(document["format"])
        if version <= FORMAT and not Document.__required_keys__ <= document.keys():
            raise KeyError
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}. Name a results directory or file.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} is cut short, or is not gensweep's results.json.") from None
    if version > FORMAT:
        raise UserError(f"{file} has format {version}; this is for {FORMAT}. Upgrade gensweep.")
    return document
