"""Judge each cell's timed outputs, and collect more evidence where the verdict is still open."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gensweep.core.errors import EngineFailure, Unsupported
from gensweep.core.gpu import find_gpu
from gensweep.core.machine import get_memory_mb
from gensweep.core.records import Evidence, Prompt, Timing
from gensweep.measure.progress import report_progress
from gensweep.measure.work import count_judging_work
from gensweep.quality.collector import SUPPLEMENT_NEW_TOKENS, Collector
from gensweep.quality.gate import assess_cell
from gensweep.runtime.supervisor import Supervisor
from gensweep.specs.cells import Cell
from gensweep.specs.job import Job, Manifest
from gensweep.specs.stages import QualitySpec
from gensweep.specs.targets import Export, Runner
from gensweep.store.cache import build_entry, read_entry, read_record

MEMORY_HEADROOM = 1.2


def measure_quality(spec: QualitySpec, job: Job) -> Manifest:
    """Store evidence for every cell that was timed. No process starts if it is all cached."""
    setup = replace(spec.source.setup, precision=_select_reference_precision(spec))
    reference = Runner(replace(spec.source, setup=setup))
    used: dict[Path, None] = {}
    cells_by_runner: dict[str, list[Cell]] = {}
    for cell in spec.cells:
        assert cell.trial
        if (timing := read_entry(cell.trial.timing)) and timing.status == "ok":
            cells_by_runner.setdefault(repr(cell.runner), []).append(cell)
    with Supervisor(reference, job, job.threads, spec.adapter) as source:
        collector = Collector(
            source.send_request, setup.model, setup.precision, bool(spec.gate.max_kl)
        )
        for cells in cells_by_runner.values():
            done = count_judging_work(cells)
            with Supervisor(cells[0].runner, job) as variant:
                variant.select_trials([cell.trial for cell in cells if cell.trial])
                for plan in filter(None, (cell.quality for cell in cells)):
                    variant.new_tokens[plan.supplement_prompts] = SUPPLEMENT_NEW_TOKENS
                outcomes = [_judge_cell(cell, spec, collector, variant, used) for cell in cells]
            report_progress(job, done, f"Judged {cells[0].runner.label}: {_summarize(outcomes)}")
    return Manifest(list(used))


def _select_reference_precision(spec: QualitySpec) -> str:
    """fp32 if it fits beside the largest variant, and otherwise the checkpoint's own."""
    gpu = find_gpu(spec.source.setup.device)
    required_mb = MEMORY_HEADROOM * (spec.fp32_mb + spec.largest_variant_mb)
    fits = required_mb < (gpu.memory_mb if gpu else get_memory_mb())
    return "fp32" if fits else spec.source.setup.precision


def _judge_cell(
    cell: Cell,
    spec: QualitySpec,
    collector: Collector,
    variant: Supervisor,
    used: dict[Path, None],
) -> str:
    trial, plan = cell.trial, cell.quality
    assert trial and plan
    # The reference's own KL is 0 by definition, which spares a process that would show it.
    is_reference = (
        plan.is_source and cell.runner.target.setup.precision == collector.reference_precision
    )

    def ask_variant(method: str, **arguments: Any) -> Any:
        if method == "compute_kl_sum" and cell.runner.server:  # a server gives no logits
            return None
        if method == "compute_kl_sum" and is_reference and not spec.adapter:
            return 0.0
        return variant.send_request(method, variant.job.call_timeout_s, **arguments)

    def collect(number: int, _: Path) -> Evidence:
        if number:
            prompts = read_record(plan.supplement_prompts, list[Prompt])
            if cell.runner.target.calibration:
                skipped = read_record(cell.runner.target.entry, Export).calibration_records
                prompts = [prompt for prompt in prompts if prompt.record not in skipped]
            return collector.judge_supplement(ask_variant, trial, prompts, number)
        timing, prompts = (
            read_record(trial.timing, Timing),
            read_record(trial.prompts, list[Prompt]),
        )
        return collector.judge_timed(
            ask_variant, trial, prompts, timing.outputs + timing.other_outputs
        )

    def read_evidence(number: int) -> Evidence:
        entry = plan.get_evidence_entry(number)
        build_entry(entry, partial(collect, number), retry=entry not in used)
        used[entry] = None
        return read_record(entry, Evidence)

    with suppress(EngineFailure, Unsupported):  # stored, and reported against the cell
        precision = cell.runner.target.setup.precision
        return assess_cell(read_evidence, spec.gate, precision, plan.is_source).finding[0]
    return "not measured"


def _summarize(outcomes: list[str]) -> str:
    return ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes))
