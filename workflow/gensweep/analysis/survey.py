"""Each cell's row from its own records, and then beside its baseline's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gensweep.analysis.baseline import compare_with_baseline
from gensweep.analysis.load import compute_cached_share, fill_load, find_load_violation
from gensweep.analysis.quality import add_task_scores, apply_task_floor, fill_assessment
from gensweep.analysis.result import Result
from gensweep.analysis.rollouts import fill_logprob_errors, fill_refresh
from gensweep.analysis.speed import fill_resources, fill_speculation, fill_speed
from gensweep.config.sweep import Quality
from gensweep.core.columns import Row
from gensweep.core.errors import EngineFailure, Unsupported
from gensweep.core.records import Check, Evidence, Prompt, Scoring, Timing
from gensweep.data.metrics.reasoning import is_reasoning_unfinished
from gensweep.data.tokenizer import decode_tokens
from gensweep.quality.gate import assess_cell
from gensweep.specs.cells import Cell, QualityPlan
from gensweep.specs.servers import Endpoint
from gensweep.specs.targets import Export
from gensweep.store.cache import read_record


class Survey:
    """Reads records, each shared one once."""

    def __init__(self, quality: Quality | None, price_per_hour: float | None) -> None:
        self.gate, self.price_per_hour = quality, price_per_hour
        self.shared: dict[Path, Any] = {}

    def read[T](self, entry: Path, kind: type[T]) -> T:
        """A record that many cells use."""
        if entry not in self.shared:
            self.shared[entry] = read_record(entry, kind)
        record: T = self.shared[entry]
        return record

    def build_results(self, cells: list[Cell]) -> list[Result]:
        """The cells' results, in their order."""
        results = {cell.id: self._build_result(cell) for cell in cells}
        for result in results.values():
            result.baseline = results[result.cell.baseline]
            if result.ok:
                compare_with_baseline(result, self.gate)
                if result.cell.min_task_score:
                    apply_task_floor(result, result.cell.min_task_score)
        return list(results.values())

    def _build_result(self, cell: Cell) -> Result:
        setup, server = cell.runner.target.setup, cell.runner.server
        row = Row(cell_id=cell.id, baseline=cell.id == cell.baseline, status="ok")
        row.precision, row.device = getattr(server, "precision", setup.precision), setup.device
        row.threads = setup.threads or None
        row.batch_size, row.num_beams = cell.batch_size, cell.num_beams
        row.refresh_every = cell.refresh_every
        result = Result(cell, row)
        try:
            if cell.failure:
                raise EngineFailure(cell.failure)
            if cell.trial is None:
                raise Unsupported(cell.unsupported)
            result.trial, result.timing = cell.trial, read_record(cell.trial.timing, Timing)
            exports = [self.read(artifact.entry, Export) for artifact in cell.runner.exports]
            prompts = self.read(cell.trial.prompts, list[Prompt])
        except (Unsupported, EngineFailure) as error:
            row.status = "unsupported" if isinstance(error, Unsupported) else "failed"
            row.reason = str(error)
            return result
        if load := cell.trial.load:
            fill_load(row, result.timing, load)
            result.limit_violation = find_load_violation(result.timing, load)
            row.meets_limits = not result.limit_violation
        else:
            fill_speed(row, result.timing)
        if cell.refresh_every:
            fill_refresh(row, result.timing)
        row.cached_share = compute_cached_share(result.timing)
        is_remote = isinstance(server, Endpoint)  # this machine's price and hardware are not its
        fill_resources(
            row, result.timing, cell.price_per_hour or (None if is_remote else self.price_per_hour)
        )
        row.hardware = server.url if isinstance(server, Endpoint) else row.hardware
        if cell.runner.speculation:
            fill_speculation(row, result.timing)
        row.truncated_prompts = sum(prompt.truncated for prompt in prompts)
        if not cell.trial.decoding.force_length:
            cut_off, tokenizer = result.list_cut_off_outputs(), cell.runner.target.tokenizer
            row.cut_off_outputs = len(cut_off)
            row.unanswered_outputs = sum(
                is_reasoning_unfinished(
                    prompts[one.prompt].text, decode_tokens(tokenizer, one.tokens)
                )
                for one in cut_off
            )
        if exports:
            _fill_artifact(result, exports)
        with _mark_unclear_on_failure(result):
            if self.gate and (plan := cell.quality):
                read_evidence = partial(self._read_evidence, plan)
                assessment = assess_cell(read_evidence, self.gate, setup.precision, plan.is_source)
                fill_assessment(result, assessment)
                if cell.trial.decoding.logprobs:
                    fill_logprob_errors(row, read_evidence(0).log_ratios)
        with _mark_unclear_on_failure(result):
            if cell.trial.check:
                result.output_scores = read_record(cell.trial.check, Check).task_scores
                add_task_scores(result, result.output_scores, result.timing.outputs)
            if cell.untimed:
                result.scoring = self.read(cell.untimed.timing, Scoring)
                add_task_scores(result, result.scoring.task_scores, result.scoring.outputs)
        return result

    def _read_evidence(self, plan: QualityPlan, number: int) -> Evidence:
        read = self.read if number else read_record  # only supplements are shared
        return read(plan.get_evidence_entry(number), Evidence)


@contextmanager
def _mark_unclear_on_failure(result: Result) -> Iterator[None]:
    try:
        yield
    except (Unsupported, EngineFailure) as error:
        result.findings.append(("unclear", f"not measured: {error}"))


def _fill_artifact(result: Result, exports: list[Export]) -> None:
    row, (target, *drafts) = result.row, exports
    row.scheme = "; draft: ".join([target.scheme, *(f"{d.engine}, {d.scheme}" for d in drafts)])
    row.quantized_share, row.export_s = target.quantized_share, target.export_s
    row.artifact_mb = sum(export.size_mb for export in exports)
    bandwidth = result.timing.bandwidth_mb_per_s
    if (
        bandwidth
        and target.step_mb
        and row.tpot_ms
        and not (result.cell.runner.speculation or result.trial.load)
    ):
        row.bandwidth_share = target.step_mb / (row.tpot_ms / 1000) / bandwidth
