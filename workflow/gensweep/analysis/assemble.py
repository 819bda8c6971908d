"""Putting rows, decisions and raw records together as results.json's document."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, fields, replace
from datetime import UTC, datetime
from statistics import fmean
from typing import Any

from gensweep.analysis import document, wording
from gensweep.analysis.choice.assemble import add_choices
from gensweep.analysis.confirmed import compute_round_rates
from gensweep.analysis.load import describe_curve
from gensweep.analysis.recommend import Decision
from gensweep.analysis.result import Result
from gensweep.analysis.survey import Survey
from gensweep.analysis.texts import add_outputs, describe_prompts, describe_record_sets
from gensweep.core.columns import SampleRow
from gensweep.core.records import Call
from gensweep.data.record import Sample
from gensweep.measure.rate import compute_pass_rates, compute_tokens_per_s
from gensweep.specs.cells import CellMetadata
from gensweep.specs.stages import SweepSpec

SPECULATIVE_SNIPPET = """\
from gensweep import load_speculative

generate = load_speculative(
    {target!r},
    draft={draft!r},
    max_draft={max_draft},
    ngram={ngram},
)
new_ids = generate(ids, max_new_tokens=32)
"""


def assemble_document(
    plan: SweepSpec, survey: Survey, results: list[Result], decisions: list[Decision]
) -> document.Document:
    """All that the sweep found."""
    indices = {result: index for index, result in enumerate(results)}
    timed = [result for result in results if result.ok]
    machines = dict.fromkeys(result.timing.machine for result in timed)
    bandwidths = {
        r.timing.machine: r.timing.bandwidth_mb_per_s for r in timed if r.row.device == "cpu"
    }
    samples = [row for result in timed for row in _build_sample_rows(result)]
    prompt_sets = defaultdict(list)
    for result in timed:
        prompt_sets[result.trial.prompts.name].append(result)
    assembled: document.Document = {
        "format": document.FORMAT,
        "name": plan.name,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "gensweep": plan.versions["gensweep"],
        "config": plan.config,
        "min_top1": plan.gate.min_top1 if plan.gate else None,
        "machines": [
            {
                "hardware": m.hardware,
                **asdict(m),
                "bandwidth_mb_per_s": _round_value(bandwidths.get(m)),
            }
            for m in machines
        ],
        "versions": plan.versions,
        "packages": plan.packages,
        "models": plan.models,
        "datasets": {
            name: _describe_dataset(survey.read(e, Sample)) for name, e in plan.samples.items()
        },
        "answers": [_build_answer(decision, plan, indices) for decision in decisions],
        "cells": [{k: _round_value(v) for k, v in vars(result.row).items()} for result in results],
        "details": [
            _build_detail(r, listing, indices, survey)
            for r, listing in zip(results, plan.listings, strict=True)
        ],
        "samples": {
            column.name: [_round_value(getattr(row, column.name)) for row in samples]
            for column in fields(SampleRow)
        },
        "prompt_sets": {
            name: describe_prompts(users, survey) for name, users in prompt_sets.items()
        },
        "record_sets": describe_record_sets(timed, survey),
    }
    add_choices(assembled)
    return assembled


def _round_value(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return int(value) if value.is_integer() else float(f"{value:.6g}")


def _describe_dataset(sample: Sample) -> dict[str, Any]:
    return {
        "field": sample.field,
        "total": sample.total,
        "sampled": len(sample.records),
        "skipped": sample.skipped,
        "reference": sample.reference_field,
        "metric": sample.metric,
    }


def _build_answer(
    decision: Decision, plan: SweepSpec, indices: dict[Result, int]
) -> document.Answer:
    winner, first = decision.winner, plan.listings[indices[decision.group[0]]]
    return {
        "group": first.cell.group,
        "model": first.columns["model"],
        "workload": first.group_label,
        "cell": indices[winner] if winner else None,
        "sentence": wording.describe_decision(decision),
        "notes": wording.list_notes(decision),
        "artifact": str(winner.cell.runner.target.path) if winner else None,
        "snippet": _render_snippet(winner) if winner else None,
        "goal": document.read_goal(plan.config, first.columns["workload"]),
        "rivals": [
            {"cell": indices[result], "outcome": outcome, "reason": reason}
            for result, outcome, reason in wording.list_rivals(decision)
        ],
    }


def _render_snippet(winner: Result) -> str | None:
    target, speculation = winner.cell.runner.target, winner.cell.runner.speculation
    if speculation is None or speculation.assisted:
        snippet, python = winner.timing.snippet, winner.cell.runner.environment.python
        return f"# Run this with {python}\n{snippet}" if snippet and python else snippet
    draft = speculation.draft and str(speculation.draft.entry / "artifact")
    return SPECULATIVE_SNIPPET.format(
        target=str(target.entry / "artifact"),
        draft=draft,
        max_draft=speculation.max_draft,
        ngram=speculation.ngram,
    )


def _build_detail(
    result: Result, listing: CellMetadata, indices: dict[Result, int], survey: Survey
) -> document.Detail:
    detail: document.Detail = {
        "cell_id": result.cell.id,
        "meaning": listing.meaning,
        "point": listing.point,
        "group": result.cell.group,
        "baseline": indices[result.baseline],
        "grid": bool(listing.point["prompt_tokens"]),
    }
    if result.ok:
        target = result.cell.runner.target
        detail["rank_key"] = list(map(_round_value, result.rank_key))
        detail["measurement"] = result.measurement
        detail["prompt_set"] = result.trial.prompts.name
        detail["settings"] = result.timing.settings
        detail["artifact"] = str(target.path)
        add_outputs(detail, result, survey)
        if not result.trial.load and len(pass_rates := compute_pass_rates(result.timing.timed)) > 1:
            scale = (result.row.tokens_per_s or 0) / fmean(pass_rates)  # passes repeat a subset
            detail["pass_tokens_per_s"] = [
                _round_value(scale * end(pass_rates)) for end in (min, max)
            ]
        if load := result.trial.load:
            curve = describe_curve(result.timing, load)
            detail["load_curve"] = [{k: _round_value(v) for k, v in one.items()} for one in curve]
            detail["constraints"] = load.constraints
    if result.scored_tokens:
        detail["scored_tokens"] = result.scored_tokens
    if result.rounds:
        is_token_rate = result.objective.compute_rate is compute_tokens_per_s
        rates = (
            compute_round_rates(result)
            if is_token_rate
            else map(compute_tokens_per_s, result.rounds)
        )
        detail["confirm_tokens_per_s"] = list(map(_round_value, rates))
    return detail


def _build_sample_rows(result: Result) -> list[SampleRow]:
    def build_row(call: Call, phase: str, number: int) -> SampleRow:
        firsts = [s.token_times_s[0] for s in call.sequences if s.token_times_s]
        return SampleRow(
            cell_id=result.cell.id,
            phase=phase,
            round=number,
            batch=call.batch,
            started_s=call.started_s,
            sequences=len(call.sequences),
            prompt_tokens=sum(sequence.prompt_tokens for sequence in call.sequences),
            output_tokens=call.tokens,
            latency_ms=1000 * call.seconds,
            ttft_ms=1000 * min(firsts) if firsts else None,
            tokens_per_s=call.tokens / call.seconds,
            other_load=round(max(0, call.other_load), 2),
            disturbed=call.disturbed,
        )

    def build_request_rows(
        windows: list[Call], phase: str, number: int, load: float
    ) -> Iterator[SampleRow]:
        for window in windows:
            for one in window.sequences:
                call = replace(
                    window,
                    batch=one.prompt,
                    started_s=one.due_s,
                    sequences=[one],
                    seconds=one.seconds or 1e-9,
                    arrived_tokens=None,
                )
                yield replace(build_row(call, phase, number), load=load, error=one.error)

    rounds = enumerate(result.rounds)
    if points := result.timing.load_points:
        runs = [
            (p.windows, "timed" if p is points[-1] else "search", n, p.load)
            for n, p in enumerate(points)
        ]
        runs += [(windows, "confirm", number, points[-1].load) for number, windows in rounds]
        return [row for run in runs for row in build_request_rows(*run)]
    return [
        *(build_row(call, call.phase, call.round) for call in result.timing.calls),
        *(build_row(call, "confirm", number) for number, calls in rounds for call in calls),
    ]
