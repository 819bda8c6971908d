"""A cell's quality verdict, as a pure function of stored evidence and the gate's limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from gensweep.config.levels import LEVELS, Level
from gensweep.config.sweep import Quality
from gensweep.core.records import Evidence, JudgedOutput
from gensweep.core.statistics import Interval, compute_t_half_width
from gensweep.core.tokens import Tokens
from gensweep.quality import intervals
from gensweep.quality.findings import PASS, Finding, check_at_most, select_worst

# The spacing of a format's values, as a share of the power of two below them.
RESOLUTION = {"fp32": 2.0**-15, "bf16": 2.0**-7, "fp16": 2.0**-10, "f16": 2.0**-10}
TIE_STEPS = 2  # both logits are rounded, after sums that were rounded too
EARLY_CONFIDENCE = 0.99  # several looks at 95% would too often stop on a lucky one
DERAILED_P_VALUE = 1e-4
SAMPLER_Z = 4
MIN_KL_OUTPUTS = 8  # resampling fewer says nothing of the spread between prompts


@dataclass(frozen=True)
class Assessment:
    """What the evidence shows."""

    finding: Finding
    columns: dict[str, Any]
    outputs: list[JudgedOutput]  # the greedy ones behind `top1_agreement`
    source_outputs: dict[int, Tokens]  # by record: the cell's that are the source's greedy ones
    is_settled: bool  # whether more evidence is of no use


def assess_cell(
    read_evidence: Callable[[int], Evidence], gate: Quality, precision: str, is_source: bool
) -> Assessment:
    """Read the cell's own evidence (0), then supplements (1, 2, ...) until the verdict is settled.

    The job that collects evidence and the report both call this, so they stop at the same one.
    """
    evidence = [read_evidence(0)]
    while True:
        assessment = _assess(evidence, gate, precision, is_source)
        if assessment.is_settled or assessment.columns["quality_positions"] >= gate.max_positions:
            return assessment
        evidence.append(read_evidence(len(evidence)))
        if not evidence[-1].greedy:  # no prompt is left
            return assessment


def _assess(evidence: list[Evidence], gate: Quality, precision: str, is_source: bool) -> Assessment:
    own, level = evidence[0], LEVELS[gate.level]
    resolution = max(RESOLUTION[own.reference_precision], RESOLUTION.get(precision, 0))
    timed = [_forgive_ties(output, resolution) for output in own.greedy]
    further = [_forgive_ties(output, resolution) for one in evidence[1:] for output in one.greedy]
    pooled = timed + _remove_overlap(further, timed)
    floor = gate.min_top1

    def check_agreement(confidence: float) -> tuple[Finding, Interval]:
        return _check_agreement(timed, pooled, floor, confidence)

    agreement, top1 = check_agreement(0.95)
    gross_counts = [_count_gross_errors(one, level, floor) for one in [*pooled, *own.sampled]]
    timed_counts = gross_counts[: len(timed)] + gross_counts[len(pooled) :]
    faults = [
        _check_gross_share(timed_counts, level),
        _check_gross_share(gross_counts, level),
        _check_severe([*pooled, *own.sampled, *own.beams], level),
        _check_first_tokens([*timed, *further], level),
        _check_sampler(own.sampled, level),
        _check_beams(own.beams, own.greedy, level),
    ]
    adapter, adapter_columns = _check_adapter(pooled, level)
    kl = _estimate_kl(pooled, 0.95)
    closeness = [agreement, _check_kl(pooled, gate, 0.95)]
    early = [check_agreement(EARLY_CONFIDENCE)[0], _check_kl(pooled, gate, EARLY_CONFIDENCE)]
    if is_source:  # it defines what is right, so rounding and sample size cannot count against it
        closeness, early = [], []
        faults = [("unclear", reason) for outcome, reason in faults if outcome != "pass"]
    has_fault = any(outcome != "pass" for outcome, _ in faults)
    columns = {
        "top1_agreement": top1.value,
        "top1_low": top1.low,
        "top1_high": top1.high,
        "kl": kl.value if kl else None,
        "identical_outputs": fmean(not any(output.gaps) for output in own.greedy),
        "divergence_gap": max(gap for output in own.greedy for gap in output.gaps),
        "gross_error_outputs": sum(map(bool, gross_counts)),
        "gross_error_tokens": sum(gross_counts),
        "quality_positions": sum(len(output.gaps) for output in pooled),
        "quality_prompts": _describe_prompts(timed, pooled),
        "reference_precision": own.reference_precision,
        **adapter_columns,
    }
    exact = {output.record: output.tokens for output in own.greedy if not any(output.gaps)}
    is_settled = has_fault or select_worst([*early, adapter])[0] != "unclear"
    return Assessment(
        select_worst([*closeness, *faults, adapter]), columns, pooled, exact, is_settled
    )


def _forgive_ties(output: JudgedOutput, resolution: float) -> JudgedOutput:
    """A gap that the coarser of the two formats cannot resolve is no disagreement."""
    tolerance = TIE_STEPS * resolution * 2 ** math.floor(math.log2(max(1, output.logit_scale)))
    return replace(output, gaps=[gap * (gap > tolerance) for gap in output.gaps])


def _remove_overlap(further: list[JudgedOutput], timed: list[JudgedOutput]) -> list[JudgedOutput]:
    """A longer continuation of a timed prompt adds only the positions past the timed output."""
    lengths = {output.record: len(output.gaps) for output in timed}
    kept = []
    for output in further:
        start = lengths.get(output.record, 0)
        if start < len(output.gaps):
            changed = output.adapter_positions and [
                i - start for i in output.adapter_positions if i >= start
            ]
            kept.append(replace(output, gaps=output.gaps[start:], adapter_positions=changed))
    return kept


def _estimate_top1(outputs: list[JudgedOutput], confidence: float) -> Interval:
    hits = [output.gaps.count(0) for output in outputs]
    return intervals.estimate_agreement(hits, [len(one.gaps) for one in outputs], confidence)


def _check_agreement(
    timed: list[JudgedOutput], pooled: list[JudgedOutput], floor: float, confidence: float
) -> tuple[Finding, Interval]:
    """Further prompts narrow the interval. They outvote neither timed outputs nor the user's."""
    users = [output for output in pooled if output.record >= 0]
    top1 = _estimate_top1(timed, 0.95)
    if top1.high >= floor:
        top1 = _estimate_top1(users, confidence)
        if top1.value >= floor and len(users) < len(pooled):
            top1 = _estimate_top1(pooled, confidence)
    if top1.low >= floor:
        return PASS, top1
    if top1.high < floor:
        return ("fail", f"top-1 agreement {top1.value:.3f} is below {floor:g}"), top1
    span = f"{top1.low:.3f} to {top1.high:.3f}"
    return ("unclear", f"top-1 agreement ({span}) may be below {floor:g}"), top1


def _count_gross_errors(output: JudgedOutput, level: Level, floor: float) -> int:
    """Tokens with a gross gap, or every miss of an output with far more than `floor` allows."""
    miss_count = len(output.gaps) - output.gaps.count(0)
    tail = intervals.compute_upper_tail(miss_count, len(output.gaps), min(1, 2 * (1 - floor)))
    if tail < DERAILED_P_VALUE and not output.surprise_variance:
        return miss_count
    return sum(gap > level.gross_gap for gap in output.gaps)


def _check_gross_share(error_counts: list[int], level: Level) -> Finding:
    affected = sum(map(bool, error_counts))
    if affected > level.max_gross_share * len(error_counts):
        return "fail", f"{affected} of {len(error_counts)} outputs have gross errors"
    return PASS


def _check_severe(outputs: list[JudgedOutput], level: Level) -> Finding:
    gap = max(gap for output in outputs for gap in output.gaps)
    if gap > level.severe_gap:
        return "fail", f"it wrote a token {gap:.1f} logits below the source model's choice"
    return PASS


def _check_first_tokens(outputs: list[JudgedOutput], level: Level) -> Finding:
    """A wrong first token changes the whole answer, and barely moves a mean over positions."""
    is_wrong = {output.record: output.gaps[0] > level.first_token_gap for output in outputs}
    wrong_count = sum(is_wrong.values())
    if intervals.estimate_share(wrong_count, len(is_wrong)).low > level.max_first_token_share:
        return "fail", f"{wrong_count} of {len(is_wrong)} outputs start with a wrong token"
    return PASS


def _check_sampler(sampled: list[JudgedOutput], level: Level) -> Finding:
    """Over many draws, the mean of −log p must be the entropy of the source's distribution."""
    excess = sum(output.surprise_excess for output in sampled)
    deviation = math.sqrt(sum(output.surprise_variance for output in sampled))
    shift = excess / max(1, sum(len(output.gaps) for output in sampled))
    if abs(excess) > SAMPLER_Z * deviation and abs(shift) > level.max_surprise_shift:
        kind = "more random" if shift > 0 else "less random"
        return "fail", f"its samples are {kind} than the source's, by {abs(shift):.2f} nats a token"
    return PASS


def _check_beams(beams: list[JudgedOutput], twins: list[JudgedOutput], level: Level) -> Finding:
    """Close models find different beams of about equal likelihood, so a mean deficit counts."""
    deficits = [one.likelihood_deficit for one in beams if one.likelihood_deficit is not None]
    greedy = {twin.record: twin.tokens for twin in twins}
    is_greedy = all(greedy.get(one.record, one.tokens) == one.tokens for one in beams)
    if is_greedy and sum(deficit > level.max_beam_deficit for deficit in deficits) > 1:
        return "fail", "its beams are its greedy outputs, where the source finds likelier ones"
    if (
        len(deficits) > 1
        and fmean(deficits) - compute_t_half_width(deficits) > level.max_beam_deficit
    ):
        return (
            "fail",
            f"its beams are {fmean(deficits):.2f} nats a token less likely than the source's",
        )
    return PASS


def _check_adapter(outputs: list[JudgedOutput], level: Level) -> tuple[Finding, dict[str, Any]]:
    if outputs[0].adapter_positions is None:
        return PASS, {}
    kept = [not one.gaps[index] for one in outputs for index in one.adapter_positions or ()]
    columns: dict[str, Any] = {"control_top1": 1 - len(kept) / sum(len(o.gaps) for o in outputs)}
    if not kept:
        return PASS, columns
    share = intervals.estimate_share(sum(kept), len(kept))
    columns["adapter_kept"] = share.value
    if share.value >= level.min_adapter_kept:
        return PASS, columns
    outcome = "fail" if share.high < level.min_adapter_kept else "unclear"
    reason = f"it keeps {sum(kept)} of the {len(kept)} tokens that the adapter changes"
    return (outcome, reason), columns


def _estimate_kl(outputs: list[JudgedOutput], confidence: float) -> Interval | None:
    measured = [output for output in outputs if output.kl_positions]
    sums, counts = [one.kl_sum for one in measured], [one.kl_positions for one in measured]
    return intervals.estimate_ratio(sums, counts, confidence) if measured else None


def _check_kl(outputs: list[JudgedOutput], gate: Quality, confidence: float) -> Finding:
    if gate.max_kl is None:
        return PASS
    if 0 < sum(bool(output.kl_positions) for output in outputs) < MIN_KL_OUTPUTS:
        return "unclear", f"KL divergence needs {MIN_KL_OUTPUTS} outputs for an interval"
    return check_at_most("KL divergence", _estimate_kl(outputs, confidence), gate.max_kl)


def _describe_prompts(timed: list[JudgedOutput], pooled: list[JudgedOutput]) -> str:
    timed_records = {output.record for output in timed}
    others = {output.record for output in pooled} - timed_records
    built_in = sum(record < 0 for record in others)
    counts = {"timed": len(timed_records), "more": len(others) - built_in, "built-in": built_in}
    return " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
