"""One model's cells, and the jobs that measure them."""

import math
import os
import shlex
import shutil
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from gensweep.config.sweep import Sweep
from gensweep.core.machine import get_machine
from gensweep.core.variables import get_runtime_variables
from gensweep.engines import BUILT_IN, load_engine_class
from gensweep.engines.base import Decoding, Engine
from gensweep.measure.batches import get_context_overflow
from gensweep.plan.calibration import plan_calibration
from gensweep.plan.graph import PlannedJob, ResourceRequest
from gensweep.plan.models import Source
from gensweep.plan.options import RunOptions
from gensweep.plan.points import Point
from gensweep.plan.prompts import EncodingPlanner, PlannedSample
from gensweep.plan.quality import QualityPlanner
from gensweep.plan.runners import (
    RunnerPlanner,
    get_artifact_key,
    get_runner_refusal,
    get_unmerged_refusal,
    list_environments,
)
from gensweep.plan.scoring import ScoringPlanner, needs_task_scores
from gensweep.plan.servers import (
    bound_measure,
    get_server_refusal,
    plan_load,
    read_json_schema,
    select_objective,
)
from gensweep.runtime.interpreter import get_installed_version, list_installed_versions
from gensweep.runtime.refresher import get_refresh_refusal
from gensweep.specs.cells import Cell, Trial
from gensweep.specs.servers import Endpoint
from gensweep.specs.stages import ConfirmationSpec, ScoringSpec, TimingSpec
from gensweep.specs.targets import Runner
from gensweep.store.cache import compute_digest, get_entry_path, select_attempt
from gensweep.store.code_digest import WORKER, digest_modules

TIMING_ROOTS = ("stages.measure_speed", "measure.gpu_bandwidth", "worker.fork_server", WORKER)
SERVER_ROOTS = ("runtime.load_process", "runtime.server_supervisor")  # started by name
PLANNED_NS = time.time_ns()
TYPICAL_TIMED_RECORDS = 16  # that a cell's time estimate covers
DECODING_KEYS = ("num_beams", "temperature", "top_k", "top_p", "repetition_penalty", "seed")


def _build_decoding(workload: Point) -> Decoding:
    limit = workload["new_tokens"] or workload["max_new_tokens"] or workload["max_total_tokens"]
    settings = {key: workload[key] for key in DECODING_KEYS}
    return Decoding(limit, bool(workload["new_tokens"]), logprobs=workload["logprobs"], **settings)


@dataclass
class ModelPlanner:
    """Plans everything between one model's directory and its confirmed timings."""

    config: Sweep
    request: RunOptions
    source: Source
    runners: RunnerPlanner
    samples: dict[str, PlannedSample]
    variants: list[Point]
    workloads: list[Point]

    def __post_init__(self) -> None:
        self.graph, self.cache_dir = self.runners.models.graph, self.runners.models.cache_dir
        encodings = EncodingPlanner(self.source, self.cache_dir)
        self.prompts = [
            encodings.add_timed(point, self._get_sample(point)) for point in self.workloads
        ]
        self.is_scored = not self.source.random_weights and needs_task_scores(self.config)
        gate = None if self.source.random_weights else self.config.quality
        self.supplement_prompts = [
            encodings.add_supplement(point, self._get_sample(point)) if gate else None
            for point in self.workloads
        ]
        self.untimed_prompts = [
            encodings.add_untimed(point, self._get_sample(point)) if self.is_scored else None
            for point in self.workloads
        ]
        self.encoding = encodings.add_job(self.graph)
        self.calibration = plan_calibration(encodings.sets.values(), encodings.samples, gate)
        gpu = min((v["device"] for v in self.variants if v["device"] != "cpu"), default=None)
        self.quality = gate and QualityPlanner(self.source, self.runners, gate, gpu or "cpu")
        self.trials: dict[str, dict[Path, Trial]] = defaultdict(dict)  # by runner
        self.loaded: dict[str, Runner] = {}
        self.scoring = ScoringPlanner(self.cache_dir)

    def _get_sample(self, workload: Point) -> PlannedSample | None:
        return self.samples.get(workload["dataset"])

    def _get_hardware(self, device: str) -> object:
        cluster = self.request.cluster
        return cluster["cpu" if device == "cpu" else "gpu"] if cluster else get_machine()

    def plan_cells(self, variant: Point) -> list[Cell]:
        """The variant's cell at each workload point, as yet without ids."""

        @cache
        def plan_runner(batch_parts: int) -> tuple[Runner, str]:
            runner = self.runners.plan_runner(self.source, variant, batch_parts, self.calibration)
            return runner, self._compute_runner_key(runner)

        engine = load_engine_class(variant["engine"]) if variant["engine"] in BUILT_IN else Engine
        cells = []
        for workload, prompts, supplement_prompts, untimed_prompts in zip(
            self.workloads, self.prompts, self.supplement_prompts, self.untimed_prompts, strict=True
        ):
            parts = engine.batch_parts(
                self.source.info, _build_decoding(workload), workload["batch_size"]
            )
            runner, key = plan_runner(parts)
            price = self.config.variants[variant.name].price_per_hour
            cell = replace(self._create_cell(runner, workload), price_per_hour=price)
            if not variant["merge_adapter"] and (reason := get_unmerged_refusal(runner)):
                cell = replace(cell, unsupported=reason, failure=None)
            if not cell.unsupported and not cell.failure:
                trial = self._plan_trial(runner, key, workload, prompts)
                cell = replace(cell, trial=trial)
                if self.quality and supplement_prompts:
                    plan = self.quality.plan_cell(runner, key, trial, supplement_prompts)
                    cell = replace(cell, quality=plan)
                if untimed_prompts:
                    untimed = self._plan_untimed(runner, trial, workload, untimed_prompts)
                    cell = replace(cell, untimed=untimed)
            cells.append(cell)
        return cells

    def _create_cell(self, runner: Runner, workload: Point) -> Cell:
        decoding = _build_decoding(workload)
        reason = get_refresh_refusal(runner) if workload["refresh_every"] else None
        reason = reason or get_server_refusal(runner, decoding, workload)
        reason = reason or get_runner_refusal(runner, decoding, workload["batch_size"])
        for artifact in runner.artifacts if workload["prompt_tokens"] else ():
            lengths = workload["prompt_tokens"], workload["new_tokens"]
            reason = reason or get_context_overflow(artifact.setup.model, *lengths)
        failures = (one.failure for one in list_environments(runner) if one.failure)
        return Cell(
            id="",
            group="",
            baseline="",
            runner=runner,
            batch_size=workload["batch_size"],
            num_beams=workload["num_beams"],
            constraints=self.config.workloads[workload.name].constraints,
            random_weights=self.source.random_weights,
            objective=select_objective(workload, self.config),
            min_task_score=self.config.workloads[workload.name].min_task_score,
            refresh_every=workload["refresh_every"],
            unsupported=reason,
            failure=None if reason else next(failures, None),
        )

    def _compute_runner_key(self, runner: Runner) -> str:
        return compute_digest(
            self._compute_output_key(runner),
            runner.target.setup.threads,
            self.config.measure.model_dump(exclude={"call_timeout", "max_endpoint_requests"}),
            digest_modules(*TIMING_ROOTS),
        )

    def _compute_output_key(self, runner: Runner) -> str:
        """What decides the text that `runner` writes."""
        setup, speculation = runner.target.setup, runner.speculation
        return compute_digest(
            [get_artifact_key(artifact) for artifact in runner.artifacts],
            speculation and (speculation.max_draft, speculation.ngram, speculation.assisted),
            runner.environment.key,
            get_runtime_variables(),
            self._get_hardware(setup.device),
            runner.server and (runner.server, digest_modules(*SERVER_ROOTS)),
            self._digest_server_inputs(runner),
            isinstance(runner.server, Endpoint) and PLANNED_NS,  # it can change unseen
        )

    def _digest_server_inputs(self, runner: Runner) -> object:
        """A `command`'s program and the files that it names, or another Python's packages."""
        program = getattr(runner.server, "program", "")
        if Path(program).name.startswith("python") and program != sys.executable:
            return list_installed_versions(program)
        words = shlex.split(getattr(runner.server, "command", None) or "")
        paths = [
            *filter(None, map(shutil.which, words[:1])),
            *(w.rpartition("=")[2] for w in words[1:]),
        ]
        files = [Path(path).absolute() for path in paths if os.path.isfile(path)]  # noqa: PTH113
        return list(map(self.runners.models.digests.digest_path, files))

    def _plan_trial(self, runner: Runner, runner_key: str, workload: Point, prompts: Path) -> Trial:
        decoding = _build_decoding(workload)
        sizes = workload["batch_size"], workload["samples_per_prompt"], workload["max_total_tokens"]
        name = runner.target.name
        settings: dict[str, Any] = {
            "stop": workload["stop"] or (),
            "json_schema": workload["json_schema"] and read_json_schema(workload["json_schema"]),
            "load": plan_load(
                workload,
                self.config.workloads[workload.name].constraints,
                self.config.measure.requests,
            ),
            "is_grid": bool(workload["prompt_tokens"]),
            "times_refresh": bool(workload["refresh_every"]),
        }
        parts = runner_key, prompts.name, vars(decoding), sizes, settings
        timing = get_entry_path(self.cache_dir, "measure_speed", name, *parts)
        if known := self.trials[runner_key].get(timing):
            return known
        sampled = None if workload["prompt_tokens"] else self._get_sample(workload)
        attempt = select_attempt(timing, self._get_since_ns(runner))
        trial = Trial(
            attempt, prompts, sampled.entry if sampled else None, decoding, *sizes, **settings
        )
        if self.is_scored and sampled:
            # Beside its timing, so that deleting timings leaves no check of other outputs.
            checker = compute_digest(
                digest_modules("stages.check_outputs"), get_installed_version("sacrebleu")
            )
            trial = replace(trial, check=timing / f"check-{attempt.name}-{checker}")
        self.loaded[runner_key] = runner
        self.trials[runner_key][timing] = trial
        return trial

    def _plan_untimed(self, runner: Runner, trial: Trial, workload: Point, prompts: Path) -> Trial:
        sampled = self.samples[workload["dataset"]].untimed
        assert sampled
        trial = replace(trial, prompts=prompts, sample=sampled.entry)
        return self.scoring.add_trial(runner, self._compute_output_key(runner), trial)

    def _get_since_ns(self, runner: Runner) -> int:
        """Earlier timings do not count if --forcerun names them or anything that they depend on."""
        names = self.request.outdated
        if not names:
            return 0
        exports = map(self.runners.add_export_job, runner.exports)
        upstream = (job for last in (self.encoding, *exports) for job in last.list_ancestors())
        is_named = any(f"/measure_speed/{runner.target.name}-" in name for name in names)
        if (
            is_named
            or "measure_speed" in names
            or any(self.graph.matches(j, names) for j in upstream)
        ):
            return self.request.forced_since_ns
        return 0

    def plan_jobs(self, cells: list[Cell]) -> list[PlannedJob]:
        """The jobs on which the results of `cells` depend."""
        jobs = [self.encoding]
        for key, runner in self.loaded.items():
            jobs += self._plan_runner_jobs(
                runner, [trial for _, trial in sorted(self.trials[key].items())]
            )
        if self.quality and (judged := [cell for cell in cells if cell.quality]):
            timings = [job for job in jobs if job.stage != "check_outputs"]
            jobs.append(self.quality.add_job(judged, timings))
        for spec in self.scoring.list_specs():
            jobs.append(self._plan_scoring_job(spec))
        if self.config.confirm and self.loaded:
            jobs.append(self._plan_confirmation(cells, jobs))
        return jobs

    def _plan_runner_inputs(self, runner: Runner) -> tuple[list[PlannedJob], int]:
        """The jobs whose products `runner` reads, and the size of its weights in MB."""
        inputs = [self.encoding, *map(self.runners.add_export_job, runner.exports)]
        sources = [self.runners.sources[artifact.entry] for artifact in runner.artifacts]
        if len(sources) > 1 and sources[1].key != self.source.key:
            inputs.append(EncodingPlanner(sources[1], self.cache_dir).add_job(self.graph))
        pairs = zip(sources, runner.artifacts, strict=False)
        return inputs, sum(source.estimate_size_mb(one.setup.precision) for source, one in pairs)

    def _plan_scoring_job(self, spec: ScoringSpec) -> PlannedJob:
        runner, device = spec.runner, spec.runner.target.setup.device
        inputs, size_mb = self._plan_runner_inputs(runner)
        record_count = max(one.score_sample or 0 for one in self.config.datasets.values())
        pass_count = len(spec.trials) * math.ceil(record_count / TYPICAL_TIMED_RECORDS)
        needs = self._estimate_resources(size_mb, pass_count, device).with_gpu(device)
        upstream = [*inputs, self.runners.add_environment_job(runner.environment)]
        entries = [trial.timing for trial in spec.trials]
        return self.graph.add("score_records", runner.target.name, spec, upstream, entries, needs)

    def _plan_runner_jobs(self, runner: Runner, trials: list[Trial]) -> list[PlannedJob]:
        inputs, size_mb = self._plan_runner_inputs(runner)
        device = runner.target.setup.device
        hardware: Any = self._get_hardware(device)
        allocation = hardware["allocation"] if self.request.cluster else None
        needs = self._estimate_resources(size_mb, len(trials), device).with_gpu(device)
        upstream = [*inputs, self.runners.add_environment_job(runner.environment)]
        if any(trial.times_refresh for trial in trials):  # several exports beside the engine
            upstream.append(self.runners.add_environment_job(runner.target.export_environment))
            export = self.runners.add_export_job(runner.target).needs
            minutes = needs.minutes + export.minutes
            needs = replace(needs, mem_mb=needs.mem_mb + export.mem_mb, minutes=minutes)
        name = runner.target.name
        unchecked = [replace(trial, check=None) for trial in trials]
        spec = TimingSpec(
            runner,
            unchecked,
            bound_measure(self.config.measure, runner),
            self.cache_dir,
            allocation,
        )
        timings = [trial.timing for trial in trials]
        timed = self.graph.add("measure_speed", name, spec, upstream, timings, needs)
        checks = [trial.check for trial in trials if trial.check]
        if not checks:
            return [*inputs, timed]
        spec = replace(spec, trials=[trial for trial in trials if trial.check])
        return [*inputs, timed, self.graph.add("check_outputs", name, spec, [timed], checks)]

    def _plan_confirmation(self, cells: list[Cell], inputs: list[PlannedJob]) -> PlannedJob:
        config = self.config
        ordered = sorted(cells, key=lambda cell: cell.id)
        spec = ConfirmationSpec(
            ordered, config.measure, config.quality, config.price_per_hour, self.cache_dir
        )
        cuda = any(variant["device"].startswith("cuda") for variant in self.variants)
        size_mb = max(self.source.estimate_size_mb(one["precision"]) for one in self.variants)
        device = "cpu" if any(one["device"] == "cpu" for one in self.variants) else "cuda"
        needs = self._estimate_resources(size_mb, 8 * len(self.workloads), device)
        needs = replace(needs, gpus=int(cuda))
        environments = (runner.environment for runner in self.loaded.values())
        upstream = [*inputs, *map(self.runners.add_environment_job, environments)]
        return self.graph.add("confirm_winners", self.source.name, spec, upstream, None, needs)

    def _estimate_resources(self, size_mb: int, cell_count: int, device: str) -> ResourceRequest:
        # One pass over all prompts may take longer than max_seconds, the more so for large models.
        mb_per_s = 20 if device == "cpu" else 400
        seconds = cell_count * (2 * self.config.measure.max_seconds + size_mb / mb_per_s)
        return ResourceRequest(2000 + int(1.5 * size_mb), 20 + int(seconds / 60))
