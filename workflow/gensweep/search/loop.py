"""Spending a budget on the policy's steps."""

from collections.abc import Callable, Iterator

from gensweep.search.policy import Policy
from gensweep.search.state import Outcomes, Stage, Step

MIN_STEP_S = 1  # no sweep starts in less
MAX_TIMING_SHARE = 1 / 3  # of the budget, for a candidate's first attempt

# The priors of `estimate_least_budget_s`, which is needed before any step has been measured.
# Apart from starting processes, costs are in passes over the model's int8 weights.
STARTUP_S = 40
EXPORT_PASSES = 1500
PASSES_PER_TIMED_TOKEN = 2.5
GATE_PASSES = 8000

RunStep = Callable[[Step, float], Outcomes]  # takes a timeout, and raises TimeoutError


def estimate_least_budget_s(
    parameter_count: int, bandwidth_mb_per_s: float, timed_token_count: int, is_on_gpu: bool
) -> float:
    """Roughly what exporting, timing and judging one candidate takes."""
    generation_passes = PASSES_PER_TIMED_TOKEN * timed_token_count + GATE_PASSES
    passes = EXPORT_PASSES + (0 if is_on_gpu else generation_passes)
    return STARTUP_S + passes * parameter_count / 1e6 / bandwidth_mb_per_s


def run_search(
    policy: Policy,
    run_step: RunStep,
    budget_s: float,
    deadline: float,
    clock: Callable[[], float],
) -> Iterator[tuple[Step, Outcomes | None]]:
    """Run steps until `deadline`, or until none is left. Yields each once it is recorded, with
    None if it timed out."""
    while (remaining_s := deadline - clock()) >= MIN_STEP_S:
        if not (choice := _select_step(policy, remaining_s, budget_s)):
            return
        step, timeout_s = choice
        start = clock()
        try:
            outcomes = run_step(step, timeout_s)
        except TimeoutError:
            if step.stage == Stage.TIMED and timeout_s >= MAX_TIMING_SHARE * budget_s:
                policy.state.record_timeout(step)
            yield step, None
        else:
            policy.state.record_outcomes(step, outcomes, clock() - start)
            yield step, outcomes


def _select_step(policy: Policy, remaining_s: float, budget_s: float) -> tuple[Step, float] | None:
    """The search's next step with its timeout, unless the leader's confirmation needs the time."""
    step, confirmation = policy.propose_step(), policy.plan_confirmation()
    available_s = remaining_s - sum(map(policy.estimate_seconds, confirmation))
    timings_s = [one.timing_s for one in policy.state.evaluations.values() if one.timing_s]
    if confirmation and (not step or available_s < max(MIN_STEP_S, min(timings_s))):
        return confirmation[0], remaining_s
    if not step:
        return None
    if step.stage == Stage.TIMED and policy.select_answer() and not policy.count_attempts(step):
        return step, min(available_s, max(MAX_TIMING_SHARE * budget_s, 2 * max(timings_s)))
    return step, available_s
