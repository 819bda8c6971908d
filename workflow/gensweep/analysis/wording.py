"""A decision in words."""

from collections.abc import Iterator

from gensweep.analysis.document import Outcome
from gensweep.analysis.figures import MAX_NAMED, format_figure, format_limits, join_facts
from gensweep.analysis.quality import lacks_only_evidence
from gensweep.analysis.recommend import Decision, format_name
from gensweep.analysis.result import Result
from gensweep.core.columns import USUAL_LENGTH
from gensweep.core.formatting import format_count, format_number
from gensweep.measure.load_limits import describe_client_overload
from gensweep.specs.servers import LaunchedServer


def describe_decision(decision: Decision) -> str:
    """What to use, how much faster it is, and what it costs."""
    winner, group = decision.winner, decision.group
    if winner is None:
        if not any(result.ok for result in group):
            return "No variant could run."
        limits = _describe_limits(group[0])
        if any(result.is_floor_unclear and lacks_only_evidence(result) for result in group):
            return f"No variant is yet shown to meet {limits}: the sample is too small to decide."
        is_gated = any(result.findings for result in group)
        demands = ["passes the quality gate"] * is_gated + [f"meets {limits}"] * bool(limits)
        return f"No variant {' and '.join(demands) or 'is eligible'}."
    if winner.trial.load:
        return _describe_load_decision(winner, group)
    row = winner.row
    sizes = {result.row.batch_size for result in group}
    label = row.variant_label + (f" at batch size {row.batch_size}" if len(sizes) > 1 else "")
    facts = [f"{row.tokens_per_s:.1f} tokens/s"]
    if row.refresh_s:
        interval = format_count(row.refresh_every or 0, "request")
        facts = [
            f"{row.amortized_tokens_per_s:.1f} tokens/s with a refresh of "
            f"{format_number(row.refresh_s)} s every {interval} "
            f"({row.tokens_per_s:.1f} between refreshes)"
        ]
    if row.task_score is not None:
        span = f"95% interval {row.task_score_low:.0%} to {row.task_score_high:.0%}"
        facts.insert(0, f"task score {row.task_score:.1%} ({span})")
    if row.cost_per_1k_requests:
        facts.insert(-1, format_figure(vars(row), "cost_per_1k_requests"))
    if not row.baseline and row.speedup:
        confirmed = (
            f"{row.confirmed_speedup:.2f}× in paired rounds, "
            f"95% interval {row.speedup_low:.2f} to {row.speedup_high:.2f}"
            if row.verdict
            else "not confirmed"
        )
        facts.append(f"{row.speedup:.2f}× {winner.baseline.row.variant_label} ({confirmed})")
    if row.top1_agreement is not None:
        facts.append(f"{row.top1_agreement:.1%} top-1 agreement with the source model")
    else:
        facts.append("random weights" if winner.cell.random_weights else "quality not checked")
    if row.logprob_error_mean is not None:
        errors = f"{row.logprob_error_mean:.2g} on average and {row.logprob_error_max:.2g} at most"
        facts.append(f"log-probability errors of {errors}")
    if row.peak_vram_mb:
        facts.append(f"{row.peak_vram_mb:,.0f} MB of GPU memory")
    elif row.peak_rss_mb:
        facts.append(f"{row.peak_rss_mb:,.0f} MB of memory")
    if row.energy_j_per_token:
        facts.append(f"{row.energy_j_per_token:.3g} J per token")
    faster = [result for result in decision.unsettled if result.rate > winner.rate]
    figures = join_facts(facts, _describe_limits(winner))
    if row.baseline and faster:
        rival = max(faster, key=lambda result: result.rate)
        return (
            f"Unsettled: {format_name(rival, winner)} may be {_select_adjectives(rival)[0]}, at "
            f"{_format_rank_figure(rival)}, but the timings are too noisy to show it. "
            f"Until then, keep {label}: {figures}"
        )
    if row.baseline and len(group) > len(sizes):
        return f"Nothing eligible beats the baseline, so keep {label}: {figures}"
    return f"Use {label}: {figures}"


def _describe_limits(result: Result) -> str:
    return format_limits(result.cell.constraints, result.cell.min_task_score)


def _select_adjectives(result: Result) -> tuple[str, str]:
    is_cost = result.cell.objective == "cost_per_1k_requests"
    return ("cheaper", "cheapest") if is_cost else ("faster", "fastest")


def _format_rank_figure(result: Result) -> str:
    """The figure by which the cell's group is ranked, or the nearest that it has."""
    row = vars(result.row)
    columns = result.cell.objective, "amortized_requests_per_s", "requests_per_s"
    return next(filter(None, (format_figure(row, column) for column in columns)), "")


def _describe_load_decision(winner: Result, group: list[Result]) -> str:
    row, load = winner.row, winner.trial.load
    assert load
    amount = (
        format_count(row.concurrency, "user")
        if row.concurrency
        else f"{row.request_rate:g} requests a second"
    )
    limits = " within your limits" if load.constraints else ""
    names = [_name_server(result) for result in group]
    name = _name_server(winner) if names.count(_name_server(winner)) == 1 else row.variant_label
    facts = [
        f"{row.tokens_per_s:.1f} tokens/s",
        f"a first token after {row.ttft_ms:.0f} ms",
        f"a reply after {row.latency_ms:.0f} ms",
    ]
    if row.task_score is not None:
        facts.append(f"task score {row.task_score:.1%}")
    if row.cost_per_1k_requests:
        facts.append(format_figure(vars(row), "cost_per_1k_requests"))
    if row.top1_agreement is not None:
        facts.append(f"{row.top1_agreement:.1%} top-1 agreement with the source model")
    verb = "serves" if load.value else "holds"
    figures = join_facts(facts, _describe_limits(winner))
    return f"Use {name}: it {verb} {amount}{limits}. That is {figures}"


def _name_server(result: Result) -> str:
    server = result.cell.runner.server
    if not isinstance(server, LaunchedServer) or server.command:
        return result.row.variant_label
    options = " and ".join(f"{key} {value}" for key, value in server.options.items())
    return f"{server.launcher} {server.precision}{options and ' with '}{options}"


def _join_labels(results: list[Result]) -> str:
    labels = list(dict.fromkeys(result.row.variant_label for result in results))
    return ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")


def list_notes(decision: Decision) -> list[str]:
    """What a reader must know before acting on the sentence."""
    timed = [result for result in decision.group if result.ok]
    return [
        *_describe_rivals(decision, timed),
        *_list_warnings(timed),
        *_list_caveats(decision.winner),
    ]


def list_rivals(decision: Decision) -> list[tuple[Result, Outcome, str]]:
    """The cells that are ahead of the winner or may be, best first, and why none of them won."""
    rivals: list[tuple[Result, Outcome, str]] = []
    for result, reason in _list_exclusions(decision):
        rivals.append((result, "unsettled" if lacks_only_evidence(result) else "ruled_out", reason))
    undecided: dict[Outcome, list[Result]] = {
        "tied": decision.tied,
        "unsettled": decision.unsettled,
    }
    for outcome, results in undecided.items():
        rivals += [(r, outcome, f"{r.row.why_not}, at {_format_rank_figure(r)}") for r in results]
    return sorted(rivals, key=lambda rival: rival[0].rank_key, reverse=True)


def _list_exclusions(decision: Decision) -> list[tuple[Result, str]]:
    """The ruled-out cells that rank above the winner, best first. Under load, all that ran."""
    winner = decision.winner
    excluded = [
        (result, reason)
        for result, reason in decision.ruled_out.items()
        if reason
        and result.ok
        and (not winner or result.trial.load or result.rank_key > winner.rank_key)
    ]
    return sorted(excluded, key=lambda pair: pair[0].rank_key, reverse=True)


def _describe_rivals(decision: Decision, timed: list[Result]) -> Iterator[str]:
    winner = decision.winner
    if winner and decision.tied:
        tied = ", ".join(format_name(result, winner) for result in decision.tied[:3])
        yield f"It is tied with {tied}: the timings cannot tell them apart."
    if decision.unsettled:
        figures = [
            f"{format_name(result, winner or result)} ({_format_rank_figure(result)})"
            for result in decision.unsettled[:MAX_NAMED]
        ]
        yield f"Unsettled: timings are too noisy to rank {', '.join(figures)}. Time more calls."
    excluded = _list_exclusions(decision)
    best_key = max((result.rank_key for result in timed), default=None)
    for index, (result, reason) in enumerate(excluded[:MAX_NAMED]):
        name, is_best = format_name(result, winner or result), result.rank_key == best_key
        if not result.trial.load and (winner or (is_best and not index)):
            adjective = _select_adjectives(result)[is_best and not index]
            name += f" is {adjective} at {_format_rank_figure(result)}, but"
        yield f"{name} is ruled out ({reason})."
    if omitted := excluded[MAX_NAMED:]:
        yield f"The column why_not has the reasons for {format_count(len(omitted), 'more cell')}."
    odd = [r for r in timed if not USUAL_LENGTH[0] <= (r.row.length_ratio or 1) <= USUAL_LENGTH[1]]
    for row in [result.row for result in sorted(odd, key=lambda result: result is not winner)][:3]:
        yield f"{row.variant_label} writes {row.length_ratio:.2f}× the baseline's tokens."


def _list_warnings(timed: list[Result]) -> Iterator[str]:
    flagged = {
        "Other load disturbed {}. Run it again.": [r for r in timed if r.row.disturbed],
        "{} slowed while running; is the machine throttling?": [r for r in timed if r.row.slowing],
    }
    yield from (text.format(_join_labels(results)) for text, results in flagged.items() if results)
    for result in timed:
        if overload := next(
            filter(None, map(describe_client_overload, result.timing.load_points)), None
        ):
            yield f"{result.row.variant_label} may hold more: at a higher load, {overload}."
    if thinking := [
        r for r in timed if 2 * (r.row.unanswered_outputs or 0) > len(r.timing.outputs)
    ]:
        yield (
            f"max_new_tokens ended most outputs of {_join_labels(thinking)} while the model was "
            "still thinking, before it answered. Raise it, or turn thinking off in "
            "chat_template_kwargs."
        )
    if len({result.timing.machine for result in timed}) > 1:
        yield "These cells ran on different hardware. Only paired rounds rank them."


def _list_caveats(winner: Result | None) -> Iterator[str]:
    if winner and winner.row.task_score is not None and winner.row.cut_off_outputs:
        counts = f"{winner.row.cut_off_outputs} of {len(winner.timing.outputs)}"
        yield f"The token limit cut off {counts} outputs, which may lower the task score."
    if winner and "built-in" in (winner.row.quality_prompts or ""):
        yield f"Quality was judged on these prompts: {winner.row.quality_prompts}."
