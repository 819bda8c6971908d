"""What planning can already tell of a workload's objective and limits."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gensweep.config.dataset import Dataset
from gensweep.config.sweep import Sweep
from gensweep.config.workload import Workload
from gensweep.core.errors import UserError
from gensweep.core.statistics import P95_MIN_VALUES
from gensweep.data.record import Sample
from gensweep.data.sampling import sample_dataset
from gensweep.plan.prompts import PlannedSample
from gensweep.quality.tasks import count_minimum_records
from gensweep.store.cache import is_reusable, read_record

MAX_READ_BYTES = 5_000_000  # planning leaves larger files, and the Hub, to the sampling job


@dataclass
class DatasetSize:
    """A dataset's numbers of records, as far as a quick reading shows. None is unknown."""

    dataset: Dataset
    planned: PlannedSample

    @cached_property
    def sample(self) -> Sample | None:
        """The timed records."""
        dataset = self.dataset
        if is_reusable(self.planned.entry):
            return read_record(self.planned.entry, Sample)
        if dataset.hub or (dataset.path and dataset.path.stat().st_size > MAX_READ_BYTES):
            return None
        return sample_dataset(dataset.select_timed())

    def count_records(self, is_scored: bool) -> int | None:
        """The records that are scored, or only those that are timed."""
        requested = (is_scored and self.dataset.score_sample) or self.dataset.select_timed().sample
        total = self.sample.total if self.sample else None
        return min((count for count in (requested, total) if count), default=None)

    def describe_shortfall(self, required_count: int, key: str) -> str | None:
        """None unless `key`, which is sample or score_sample, is known to give too few records."""
        count = self.count_records(key == "score_sample")
        if count is None or count >= required_count:
            return None
        is_file_small = self.sample and self.sample.total < required_count
        fix = "Add records to the dataset" if is_file_small else f"Raise `{key}`"
        return f"cannot be met with {count:,} records; it takes {required_count:,} or more. {fix}."


def check_prices(config: Sweep, origin: Path) -> None:
    """Under `objective: cost`, every variant has a price, or all share an unpriced machine."""
    for name, workload in config.workloads.items():
        models = set(workload.models or config.models)
        variants = {k: v for k, v in config.variants.items() if models & set(v.models or models)}
        unpriced = [
            key
            for key, variant in variants.items()
            if not variant.price_per_hour and (any(variant.url) or not config.price_per_hour)
        ]
        urls = {url for variant in variants.values() for url in variant.url}
        is_mixed = len(unpriced) < len(variants) or len(urls) > 1
        if workload.objective == "cost" and unpriced and is_mixed:
            raise UserError(
                f"{origin}: workloads.{name} has `objective: cost`, but variants.{unpriced[0]} has "
                "no price. Set `price_per_hour` on it or, unless it has a `url`, at the top level."
            )


def check_limits(config: Sweep, origin: Path, samples: dict[str, PlannedSample]) -> list[str]:
    """Warnings for limits that no cell can meet with so few records, and for a missing metric."""
    sizes = {name: DatasetSize(config.datasets[name], one) for name, one in samples.items()}
    warnings = []
    for name, workload in config.workloads.items():
        for dataset in filter(None, () if all(workload.prompt_tokens) else workload.dataset):
            size, model_count = sizes[dataset], len(workload.models or config.models)
            max_drop = config.quality and config.quality.max_task_drop
            needs_metric = workload.min_task_score or max_drop or model_count > 1
            if needs_metric and size.sample and not size.sample.metric:
                fix = f"give datasets.{dataset} a `reference:` field and a `metric:`."
                if workload.min_task_score:
                    raise UserError(
                        f"{origin}: workloads.{name}.min_task_score needs scores: {fix}"
                    )
                outcome = "cannot meet max_task_drop" if max_drop else "has no answer across models"
                warnings.append(f"without scores, workloads.{name} {outcome}: {fix}")
                continue
            for limit, count, key in _list_requirements(config, name, workload):
                if shortfall := size.describe_shortfall(count, key):
                    warnings.append(f"on datasets.{dataset}, {limit} {shortfall}")
    return list(dict.fromkeys(warnings))


def _list_requirements(
    config: Sweep, name: str, workload: Workload
) -> Iterator[tuple[str, int, str]]:
    """Each limit, the fewest records that can meet it, and the key that sets their number."""
    if floor := workload.min_task_score:
        limit = f"workloads.{name}.min_task_score = {floor:g}"
        yield limit, count_minimum_records(floor), "score_sample"
    if config.quality and (drop := config.quality.max_task_drop):
        yield f"quality.max_task_drop = {drop:g}", count_minimum_records(1 - drop), "score_sample"
    if not any(workload.concurrency + workload.request_rate):
        per_batch = min(workload.batch_size) / max(workload.samples_per_prompt)
        for column in (column for column in workload.constraints if column.endswith("_p95_ms")):
            per_value = per_batch if column == "latency_p95_ms" else 1
            count = int((P95_MIN_VALUES - 1) * per_value) + 1
            yield f"workloads.{name}.constraints.{column}", count, "sample"
