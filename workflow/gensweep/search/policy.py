"""Which step is worth running next, and which candidate is the answer. Nothing here runs one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gensweep.config.candidates import Candidate, Settings
from gensweep.core.statistics import SAME_WITHIN
from gensweep.measure.rounds import ROUNDS
from gensweep.search.state import Evaluation, SearchState, Stage, Step

# A narrower precision or an option seldom gains more than 1 ÷ this, so a slower parent is dropped.
MIN_PARENT_SHARE = 0.6
MIN_RUNNER_UP_SHARE = 0.8  # engines differ in what speculation gains them
MAX_BATCH_SIZE = 256


def select_fastest(evaluations: Iterable[Evaluation]) -> Evaluation | None:
    """A later evaluation must be clearly faster than an earlier one, or noise would choose."""
    best = None
    for evaluation in evaluations:
        if not best or evaluation.tokens_per_s > (1 + SAME_WITHIN) * best.tokens_per_s:
            best = evaluation
    return best


@dataclass(frozen=True)
class Policy:
    """A greedy search. A *base* is an unrefined candidate; its *family* adds its refinements."""

    state: SearchState
    candidates: list[Candidate]
    list_refinements: Callable[[Settings], dict[str, Settings]]
    searches_batch_size: bool = False
    unbuilt_engines: frozenset[str] = frozenset()  # whose environments must be compiled first

    def select_answer(self) -> Evaluation | None:
        """The fastest candidate that has passed the gate on the held-out prompts."""
        return select_fastest(e for e in self._list_contenders() if e.stage >= Stage.VALIDATED)

    def select_leader(self) -> Evaluation | None:
        """The fastest candidate whose weights have passed the gate on any prompts."""
        answer = self.select_answer()
        return select_fastest([answer, *self._list_contenders()] if answer else [])

    def count_attempts(self, step: Step) -> int:
        """Steps with a higher count run later, and an engine that must be compiled starts at 1."""
        candidate = step.candidates[-1]
        used_engines = {one.candidate.variant["engine"] for one in self._list_viable()}
        is_unbuilt = candidate.variant["engine"] in self.unbuilt_engines - used_engines
        return self.state.get_evaluation(candidate).attempt_count + is_unbuilt

    def propose_step(self) -> Step | None:
        """The most promising step of the search, or None once nothing is worth trying."""
        return min(self._iterate_steps(), key=self.count_attempts, default=None)

    def plan_confirmation(self) -> list[Step]:
        """The steps that remain before the leader is the confirmed answer."""
        if not (leader := self.select_leader()):
            return []
        finalists = self._list_finalists(leader)
        steps = [Step(Stage.VALIDATED, (leader.candidate,))]
        steps += [Step(Stage.CONFIRMED, finalists)] if len(finalists) > 1 else []
        return [step for step in steps if step.stage > leader.stage]

    def estimate_seconds(self, step: Step) -> float:
        """The duration of a step of the confirmation, from its candidates' earlier steps."""
        finalists = [self.state.get_evaluation(candidate) for candidate in step.candidates]
        if step.stage == Stage.VALIDATED:
            return self._estimate_validation_s(finalists[0])
        unvalidated = (one for one in finalists[:-1] if one.stage < Stage.VALIDATED)
        gates_s = sum(map(self._estimate_validation_s, unvalidated))
        startup_s = min(one.timing_s - one.run_s for one in finalists)
        return max(0, startup_s) + gates_s + ROUNDS * sum(one.round_s for one in finalists)

    def _estimate_validation_s(self, evaluation: Evaluation) -> float:
        base = self._get_base(evaluation)
        export_s = base.timing_s if base.candidate.is_tuned else 0  # other prompts, another mix
        return export_s + evaluation.run_s + base.gate_s

    def _list_viable(self) -> list[Evaluation]:
        return [one for one in self.state.evaluations.values() if one.is_viable]

    def _get_base(self, evaluation: Evaluation) -> Evaluation:
        candidate = evaluation.candidate
        is_refined = candidate.kind == "refinement"
        return self.state.evaluations[str(candidate.parent)] if is_refined else evaluation

    def _list_family(self, base: Evaluation) -> list[Evaluation]:
        return [one for one in self.state.evaluations.values() if self._get_base(one) is base]

    def _has_sound_weights(self, evaluation: Evaluation) -> bool:
        """A refinement writes what its base does, so one's rejection speaks for its family."""
        base = self._get_base(evaluation)
        is_rejected = any(one.rejection for one in self._list_family(base))
        is_base_sound = base.is_viable and base.stage >= Stage.JUDGED and not is_rejected
        return evaluation.stage >= Stage.JUDGED or is_base_sound

    def _list_contenders(self) -> list[Evaluation]:
        sound = [one for one in self._list_viable() if self._has_sound_weights(one)]
        names = {one.candidate.name for one in sound}
        return [one for one in sound if one.outranked_by not in names]

    def _list_finalists(self, leader: Evaluation) -> tuple[Candidate, ...]:
        """The fastest off-the-shelf variant or else `leader`'s base, any earlier confirmed
        answer, and `leader`."""
        rivals = [e for e in self._list_viable() if e is not leader and self._has_sound_weights(e)]
        rivals.sort(key=lambda one: one.tokens_per_s, reverse=True)
        usual = [one.variant for one in self.candidates if one.kind != "derived"]
        baselines = [one for one in rivals if one.candidate.variant in usual]
        baselines += [one for one in rivals if one is self._get_base(leader)]
        incumbents = [e for e in rivals if e.stage == Stage.CONFIRMED and not e.outranked_by]
        finalists = [leader.candidate]
        for group in (incumbents, baselines):
            for rival in (one.candidate for one in group):
                others = [one for one in finalists if one != rival]
                if _is_full_grid([rival, *others]):
                    finalists = [rival, *others]
                    break
        return tuple(finalists)

    def _iterate_steps(self) -> Iterator[Step]:
        bases = [one for one in self._list_viable() if one.candidate.kind != "refinement"]
        best = select_fastest(bases)
        if best:
            yield from self._iterate_family_steps(best)
        pending = [c for c in self.candidates if _is_pending(self.state.get_evaluation(c))]
        ranks = {one.name: self._rank_candidate(one, best) for one in pending}
        for rank in range(3):
            yield from (Step(Stage.TIMED, (one,)) for one in pending if ranks[one.name] == rank)
            if rank == 1 and best:
                yield from self._iterate_runner_up_steps(best, bases)

    def _iterate_runner_up_steps(self, best: Evaluation, bases: list[Evaluation]) -> Iterator[Step]:
        engine = best.candidate.variant["engine"]
        runner_up = select_fastest(e for e in bases if e.candidate.variant["engine"] != engine)
        if runner_up and runner_up.tokens_per_s >= MIN_RUNNER_UP_SHARE * best.tokens_per_s:
            yield from self._iterate_family_steps(runner_up)

    def _rank_candidate(self, candidate: Candidate, best: Evaluation | None) -> int | None:
        """0 runs first. None is dropped, or waits for its parent's result."""
        if not candidate.parent:
            return 0 if candidate.kind == "root" else 2
        parent = self.state.evaluations.get(candidate.parent)
        if not parent or parent.stage == Stage.PROPOSED:
            return 2 if parent and (parent.failure or parent.attempt_count) else None
        is_contender = not best or parent.tokens_per_s >= MIN_PARENT_SHARE * best.tokens_per_s
        needs_wider = candidate.kind == "fallback"
        return 1 if is_contender and bool(parent.rejection) == needs_wider else None

    def _iterate_family_steps(self, base: Evaluation) -> Iterator[Step]:
        """Judge `base`, then try each refinement once, on the fastest of its family."""
        has_answer = self.select_answer() is not None
        if base.stage < (Stage.JUDGED if has_answer else Stage.VALIDATED):
            yield Step(Stage.JUDGED if has_answer else Stage.VALIDATED, (base.candidate,))
            return
        family = self._list_family(base)
        if any(one.rejection for one in family):
            return
        tried = [_get_settings(one.candidate) for one in family if not _is_pending(one)]
        best = (select_fastest(one for one in family if one.is_viable) or base).candidate
        for change in self._list_changes(best):
            if not any(settings | change == settings for settings in tried):
                variant = _get_settings(best) | change
                batch_size = variant.pop("batch_size")
                name = self._name_refinement(base.candidate, variant, batch_size)
                candidate = Candidate(name, variant, "refinement", base.candidate.name, batch_size)
                yield Step(Stage.TIMED, (candidate,))

    def _list_changes(self, candidate: Candidate) -> list[Settings]:
        size = candidate.batch_size
        sizes = (2 * size, size // 2) if self.searches_batch_size else ()
        changes: list[Settings] = [{"batch_size": n} for n in sizes if 1 <= n <= MAX_BATCH_SIZE]
        if "speculate" in candidate.variant:  # which takes one sequence at a time
            changes = []
        refinements = self.list_refinements(candidate.variant).values()
        return changes + [one for one in refinements if size == 1 or "speculate" not in one]

    def _name_refinement(self, base: Candidate, variant: Settings, batch_size: int) -> str:
        named = self.list_refinements(base.variant).items()
        words = [n for n, one in named if "speculate" in one and variant | one == variant]
        words += [f"threads_{variant['threads']}"] if "threads" in variant else []
        words += [f"batch_{batch_size}"] if batch_size != base.batch_size else []
        return "_".join([base.name, *words])


def _is_pending(evaluation: Evaluation) -> bool:
    return evaluation.stage == Stage.PROPOSED and not evaluation.failure


def _get_settings(candidate: Candidate) -> Settings:
    return candidate.variant | {"batch_size": candidate.batch_size}


def _is_full_grid(candidates: list[Candidate]) -> bool:
    """Whether a sweep of these variants at these batch sizes has no other cell."""
    variants = {repr(sorted(one.variant.items())) for one in candidates}
    return len(variants) * len({one.batch_size for one in candidates}) == len(candidates)
