"""The columns that set a cell beside its baseline."""

from statistics import fmean

from gensweep.analysis.result import Result
from gensweep.analysis.rollouts import amortize_rate
from gensweep.config.sweep import Quality
from gensweep.quality import tasks
from gensweep.quality.findings import select_worst


def compare_with_baseline(result: Result, quality: Quality | None) -> None:
    """Fill in the columns that need the baseline's, and with them, the gate."""
    row, base = result.row, result.baseline.row
    if row.output_tokens and base.output_tokens and row.tokens_per_s and base.tokens_per_s:
        row.length_ratio = row.output_tokens / base.output_tokens
        if result.timing.machine == result.baseline.timing.machine:
            rate = amortize_rate(row, row.tokens_per_s)
            row.speedup = rate / amortize_rate(base, base.tokens_per_s)
            row.request_speedup = row.speedup / row.length_ratio
            row.disturbed = row.disturbed or base.disturbed
    if result.baseline.ok and result.rank_key[0] != result.baseline.rank_key[0]:  # capacities
        is_comparable = result.has_comparable_machine(result.baseline)
        verdict = "faster" if result.rank_key > result.baseline.rank_key else "slower"
        row.verdict = verdict if is_comparable else None
    drops = tasks.compute_drops(result.task_scores, result.baseline.task_scores)
    row.task_drop = fmean(drops) if drops else None
    if quality and result.trial.check and not row.baseline:
        result.findings.append(tasks.check_task_drop(drops, quality))
        if base.status == "failed" and row.task_score is not None:
            result.findings.append(("unclear", "the baseline failed, so no task drop is known"))
    if result.findings:
        row.quality_gate = select_worst(result.findings)[0]
