"""Draws a dataset's sample in two streaming passes: one counts, the other collects."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice, takewhile
from pathlib import Path
from time import monotonic

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.databases import find_sqlite_files
from gensweep.data.formats.hub import require_library
from gensweep.data.formats.text import MAX_RECORD_CHARS, create_size_error
from gensweep.data.json_values import MAX_DEPTH
from gensweep.data.layout import Layout, detect_layout
from gensweep.data.metrics.custom import list_metric_files, load_custom_metric
from gensweep.data.metrics.reasoning import extract_answer
from gensweep.data.record import Record, Sample
from gensweep.data.rows import LayoutMismatch, Row, SkippedRecord, format_columns
from gensweep.data.source import Source, open_source

MAX_UNSAMPLED = 10_000  # more prompts than this, for every cell, is hardly ever what was meant
MAX_LABELS = 1_000
SPARE_RECORDS = 256
HEAD_RECORDS = 200  # the records from which the layout is read
_CHECK_SECONDS = 0.2
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half a character; tokenizers refuse it


@dataclass
class _Counts:
    """What the first pass finds."""

    records: int = 0
    references: int = 0
    labels: set[str] = field(default_factory=set)
    skipped: Counter[str] = field(default_factory=Counter)


def sample_dataset(dataset: Dataset) -> Sample:
    """The records that `sample` and `seed` pick, which are the same on every machine.

    With `score_sample`, they are the records that it adds to those of `dataset.select_timed()`.
    """
    source = open_source(dataset)
    layout = _detect_layout(dataset, source)
    counts = _count_records(source.name, source.rows(), layout)
    _require_content(counts, dataset, source)
    drawn, further = _draw_indexes(counts.records, dataset)
    if dataset.score_sample:
        drawn, further = further, []
    found = _collect_records(
        _iterate_records(source.name, source.rows(), layout, Counter()), {*drawn, *further}
    )
    if labels := sorted(counts.labels):
        found = {index: replace(record, labels=labels) for index, record in found.items()}
    records = [found[index] for index in drawn]
    has_references = bool(counts.references)
    is_scored = has_references or not _needs_references(dataset)
    return Sample(
        records=records,
        spare=[found[index] for index in further],
        total=counts.records,
        field=source.label.replace("{}", layout.label, 1),
        metric=(dataset.metric or "chrf") if is_scored else None,
        skipped=dict(counts.skipped),
        reference_field=(layout.reference or "the final answer") if has_references else None,
    )


def check_dataset(dataset: Dataset) -> None:
    """Raises what sampling would, as far as a moment's reading of the file's start shows."""
    if dataset.metric and dataset.metric_file:
        load_custom_metric(dataset.metric)
    if dataset.hub is not None:
        require_library(dataset.hub)
        return
    source = open_source(dataset)
    layout = _detect_layout(dataset, source)
    deadline = monotonic() + _CHECK_SECONDS
    start = takewhile(lambda _: monotonic() < deadline, source.rows())
    counts = _count_records(source.name, start, layout)
    if monotonic() < deadline:  # that was the whole file
        _require_content(counts, dataset, source)


def list_input_files(dataset: Dataset) -> list[Path]:
    """Every local file or directory whose content decides the sample or its scores."""
    paths = [path for path in (dataset.path, dataset.system_file) if path]
    if dataset.hub is not None and Path(dataset.hub).is_absolute():
        paths.append(Path(dataset.hub))
    for path in filter(None, (dataset.schemas, dataset.databases)):
        paths += find_sqlite_files(path).values() if path.is_dir() else [path]
    if dataset.metric_file:
        paths += list_metric_files(dataset.metric_file)
    return list(dict.fromkeys(paths))


def _needs_references(dataset: Dataset) -> bool:
    if dataset.metric and dataset.metric_file:
        return "reference" in load_custom_metric(dataset.metric).parameters
    return True


def _require_content(counts: _Counts, dataset: Dataset, source: Source) -> None:
    if not counts.records:
        reasons = ", ".join(f"{reason} ({count})" for reason, count in counts.skipped.items())
        raise UserError(f"{source.name}: no record has a usable prompt: {reasons}.")
    if (
        (dataset.metric or dataset.reference or dataset.score_sample)
        and not counts.references
        and _needs_references(dataset)
    ):
        kind = {"final_number": "a number", "json_match": "JSON"}.get(dataset.metric or "", "text")
        raise UserError(
            f"{source.name}: no record has a reference to score against. Name a field that "
            f"holds {kind} with `reference:`, or remove `metric:` and `reference:`"
            f"{' and `score_sample:`' * bool(dataset.score_sample)}."
        )


def _detect_layout(dataset: Dataset, source: Source) -> Layout:
    try:
        return detect_layout(dataset, list(islice(source.rows(), HEAD_RECORDS)))
    except LayoutMismatch as error:
        raise UserError(f"{source.name}: {error}") from error


def _iterate_records(
    name: str, rows: Iterable[Row], layout: Layout, skipped: Counter[str]
) -> Iterator[tuple[Record, Row]]:
    for index, row in enumerate(rows):
        try:
            record = layout.build_record(index, row)
            text = "".join(_iterate_strings([record.reference, record.messages, record.tools]))
            if len(text) > MAX_RECORD_CHARS:
                raise create_size_error(f"{name}, record {index + 1}")
            if not text.isascii() and _SURROGATE.search(text):
                raise SkippedRecord("broken Unicode escape")
        except SkippedRecord as reason:
            skipped[str(reason)] += 1
        except LayoutMismatch as error:
            raise UserError(f"{name}, record {index + 1}: {error}") from error
        except RecursionError:
            raise UserError(
                f"{name}, record {index + 1}: a value is nested deeper than the limit of "
                f"{MAX_DEPTH} levels. Flatten or remove it."
            ) from None
        else:
            yield record, row


def _iterate_strings(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict):
            yield from _iterate_strings([*value, *value.values()])
        elif isinstance(value, list):
            yield from _iterate_strings(value)


def _count_records(name: str, rows: Iterable[Row], layout: Layout) -> _Counts:
    counts, dataset = _Counts(), layout.dataset
    for record, _ in _iterate_records(name, rows, layout, counts.skipped):
        counts.records += 1
        counts.references += record.reference is not None
        if dataset.metric == "label" and record.reference is not None:
            counts.labels.add(extract_answer(record.reference).strip())
        if len(counts.labels) > MAX_LABELS:
            raise UserError(
                f"{name} has more than {MAX_LABELS:,} different references, which is too many for "
                "`metric: label`. Name the field of labels with `reference:`, or use exact_match."
            )
        if not (dataset.sample or dataset.score_sample) and counts.records > MAX_UNSAMPLED:
            raise UserError(
                f"{name} has more than {MAX_UNSAMPLED:,} prompts, and every variant would "
                "run all of them. Say how many to draw, such as `sample: 64`."
            )
    return counts


def _draw_indexes(total: int, dataset: Dataset) -> tuple[list[int], list[int]]:
    """The indexes, among the usable records, of the timed ones and of further ones."""
    timed_count = dataset.select_timed().sample
    if timed_count is None or total <= timed_count:
        return list(range(total)), []
    import numpy

    generator = numpy.random.default_rng(dataset.seed)
    drawn = generator.choice(total, size=timed_count, replace=False).tolist()
    count = dataset.score_sample or timed_count + SPARE_RECORDS
    more = generator.choice(total, size=min(total, count), replace=False)
    return drawn, more[~numpy.isin(more, drawn)][: count - timed_count].tolist()


def _collect_records(records: Iterable[tuple[Record, Row]], indexes: set[int]) -> dict[int, Record]:
    return {
        index: replace(record, columns=format_columns(row))
        for index, (record, row) in enumerate(islice(records, max(indexes, default=-1) + 1))
        if index in indexes
    }
