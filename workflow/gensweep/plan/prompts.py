"""Planning each dataset's sample, and each model's encodings of it."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gensweep.config.dataset import Dataset
from gensweep.data.formats.hub import require_library
from gensweep.data.sampling import check_dataset, list_input_files
from gensweep.plan.fingerprints import FileDigests
from gensweep.plan.graph import Graph, PlannedJob
from gensweep.plan.models import Source
from gensweep.plan.points import Point
from gensweep.runtime.interpreter import get_installed_version
from gensweep.specs.inputs import EncodingSpec, PromptSet
from gensweep.specs.stages import SamplingSpec
from gensweep.store import hub
from gensweep.store.cache import compute_digest, get_entry_path, is_reusable
from gensweep.store.code_digest import digest_modules

SUPPLEMENT_GRID_ROWS = 64


@dataclass(frozen=True)
class PlannedSample:
    """A dataset's sample."""

    entry: Path
    job: PlannedJob
    content: str  # a digest of the dataset alone, the same on any machine and in any release
    untimed: "PlannedSample | None" = None  # the records that `score_sample` adds


def plan_sample(
    dataset: Dataset, graph: Graph, cache_dir: Path, digests: FileDigests, refresh: bool = False
) -> PlannedSample:
    """The jobs that sample `dataset`. A new dataset is first checked, so that errors come early."""
    timed = _plan_records(dataset.select_timed(), graph, cache_dir, digests, refresh)
    if not dataset.score_sample:
        return timed
    return replace(timed, untimed=_plan_records(dataset, graph, cache_dir, digests, refresh))


def _plan_records(
    dataset: Dataset, graph: Graph, cache_dir: Path, digests: FileDigests, refresh: bool
) -> PlannedSample:
    settings = dataset.dump_portable_settings()
    content = compute_digest(
        settings, [digests.digest_path(file) for file in list_input_files(dataset)]
    )
    if dataset.hub and not Path(dataset.hub).is_absolute():
        require_library(dataset.hub)
        commit = hub.pin_dataset(dataset.hub, dataset.revision or "main", cache_dir, refresh)
        dataset = dataset.model_copy(update={"revision": commit})
    # A file's suffix decides how it is read, and records keep their databases' paths.
    paths = (
        dataset.path and dataset.path.suffixes,
        dataset.schemas,
        dataset.databases,
        dataset.metric,
    )
    entry = get_entry_path(
        cache_dir,
        "sample_dataset",
        "records",
        content,
        paths,
        dataset.revision,
        get_installed_version("numpy"),
        digest_modules("stages.sample_dataset"),
    )
    if not is_reusable(entry):
        check_dataset(dataset)
    job = graph.add("sample_dataset", "records", SamplingSpec(entry, dataset), entries=[entry])
    return PlannedSample(entry, job, content)


def get_tokenizer_entry(source: Source, cache_dir: Path) -> Path:
    """Where the model's tokenizer is kept, for decoding without transformers."""
    libraries = get_installed_version("transformers"), get_installed_version("tokenizers")
    parts = source.key, libraries, digest_modules("stages.encode_prompts")
    return get_entry_path(cache_dir, "tokenizer", source.name, *parts)


@dataclass
class EncodingPlanner:
    """Collects one model's prompt sets, so that one job loads its tokenizer for them all."""

    source: Source
    cache_dir: Path
    sets: dict[Path, PromptSet] = field(default_factory=dict)
    samples: list[PlannedJob] = field(default_factory=list)

    def add_timed(self, workload: Point, sampled: PlannedSample | None) -> Path:
        """The prompts that a workload point times."""
        if workload["prompt_tokens"]:
            rows = -(-workload["batch_size"] // workload["samples_per_prompt"])
            name = f"grid-{workload['prompt_tokens']}"
            return self._add_set(name, sampled, prompt_tokens=workload["prompt_tokens"], rows=rows)
        return self._add_set("dataset", sampled, **self._get_formatting(workload))

    def add_untimed(self, workload: Point, sampled: PlannedSample | None) -> Path | None:
        """The prompts that `score_sample` adds to a workload point, if it adds any."""
        if workload["prompt_tokens"] or not sampled or not sampled.untimed:
            return None
        return self._add_set("untimed", sampled.untimed, **self._get_formatting(workload))

    def add_supplement(self, workload: Point, sampled: PlannedSample | None) -> Path:
        """Further prompts like the workload's, for a quality verdict that needs more evidence."""
        if length := workload["prompt_tokens"]:
            settings = {"prompt_tokens": length, "rows": SUPPLEMENT_GRID_ROWS}
        else:
            settings = self._get_formatting(workload)
        return self._add_set("quality", sampled, for_quality=True, **settings)

    def _get_formatting(self, workload: Point) -> dict[str, Any]:
        settings = {key: workload[key] for key in ("chat_template", "max_input_tokens")}
        if workload["chat_template"] is not False:
            settings["template_kwargs"] = self.source.chat_template_kwargs
        return settings

    def _add_set(self, name: str, sampled: PlannedSample | None, **settings: Any) -> Path:
        requested = PromptSet(Path(), None, **settings)
        # Very long grid prompts continue into text that ships with Python.
        built_in = sys.version_info[:2]
        own = sampled and sampled.entry.name
        parts = get_tokenizer_entry(self.source, self.cache_dir).name, own, requested, built_in
        entry = get_entry_path(
            self.cache_dir, "encode_prompts", f"{self.source.name}-{name}", *parts
        )
        self.sets[entry] = replace(
            requested, entry=entry, sample=sampled.entry if sampled else None
        )
        self.samples += [sampled.job] if sampled else []
        return entry

    def add_job(self, graph: Graph) -> PlannedJob:
        """The job that encodes every set asked for so far."""
        source, tokenizer = self.source, get_tokenizer_entry(self.source, self.cache_dir)
        spec = EncodingSpec(
            tokenizer, source.directory, source.info, [self.sets[e] for e in sorted(self.sets)]
        )
        inputs = [source.job, *self.samples]
        return graph.add("encode_prompts", source.name, spec, inputs, [tokenizer, *self.sets])
