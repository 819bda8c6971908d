"""One call of `gensweep tune`: prepare the search, run it, and keep its answer on disk."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import to_json

from gensweep.config.candidates import Settings, find_sibling, list_candidates, list_refinements
from gensweep.config.sweep import Sweep
from gensweep.core.errors import UserError, suggest_choice
from gensweep.core.machine import get_machine
from gensweep.core.variables import get_runtime_variables
from gensweep.engines import BUILT_IN
from gensweep.engines.base import ModelInfo
from gensweep.measure.bandwidth import measure_bandwidth_mb_per_s
from gensweep.plan.fingerprints import FileDigests
from gensweep.plan.graph import Graph
from gensweep.plan.models import ModelResolver, Source
from gensweep.runtime.interpreter import list_installed_versions
from gensweep.runtime.selector import EnvironmentRequest, EnvironmentSelector
from gensweep.search import sweeps, wording
from gensweep.search.loop import estimate_least_budget_s, run_search
from gensweep.search.policy import Policy
from gensweep.search.prompts import split_prompts
from gensweep.search.state import Outcomes, SearchState, Stage, Step
from gensweep.store.cache import (
    compute_digest,
    is_reusable,
    read_json,
    translate_write_errors,
    write_atomically,
)
from gensweep.store.code_digest import WORKER, digest_modules

FIRST_BATCH_SIZE = 8  # where the batch size is searched
SHORT_CONTEXT = 2048  # up to this, prompts are shortened to fit
STATE_FILE = "state.json"


@dataclass(frozen=True)
class TuneRequest:
    """What the user asked for."""

    config: Sweep  # with one model, dataset and workload; its one variant names device and draft
    budget_s: float
    deadline: float  # by the tuner's clock
    engines: tuple[str, ...] = ()  # empty is all


class Tuner:
    """A search whose answer is in results/<name>/ from its first step on."""

    def __init__(self, request: TuneRequest, clock: Callable[[], float] = time.monotonic) -> None:
        self.request, config, self.clock = request, request.config, clock
        self.saved_answer: tuple[Step, str] | None = None  # with its description
        results = Path("results").resolve()
        directory, cache_dir = results / config.name, results / "cache"
        (dataset,), (variant,) = config.datasets.values(), config.variants.values()
        self.prompts = split_prompts(dataset)
        digests = FileDigests(cache_dir)
        resolver = ModelResolver(Graph(directory), cache_dir, digests, False)
        self.source = resolver.resolve(next(iter(config.models.values())))
        self.device, speculate = variant.device[0], variant.speculate[0]
        draft: str | Settings | None
        draft_key: str | None
        if speculate and speculate.draft:
            draft_key = resolver.resolve(speculate.draft).key
            draft = _shorten_model(speculate.draft.model_dump(exclude_defaults=True))
        else:
            draft = draft_key = find_sibling(self.source.about["source"], cache_dir)
        digests.save()
        self.runner = _create_runner(config, self.source.info, directory, cache_dir)
        self.policy = self._create_policy(draft)
        self.policy.state.key = compute_digest(
            (self.source.key, draft_key, self.runner, self.policy.candidates),
            (self.prompts.search.hex(), self.prompts.held_out.hex()),
            (get_machine(), list_installed_versions(None), get_runtime_variables()),
            digest_modules("search.tune", "stages.measure_speed", "stages.measure_quality", WORKER),
            digest_modules(*(f"engines.{name}.engine" for name in BUILT_IN)),
        )

    def _create_policy(self, draft: str | Settings | None) -> Policy:
        is_batched = self.runner.workload["objective"] == "throughput"
        engines, info = self.request.engines, self.source.info
        candidates = [
            replace(candidate, batch_size=FIRST_BATCH_SIZE if is_batched else 1)
            for candidate in list_candidates(info, self.source.parameters, self.device)
        ]
        self.fallback = candidates[0]
        known = dict.fromkeys(one.variant["engine"] for one in candidates)
        for engine in (engine for engine in engines if engine not in known):
            raise UserError(
                f"--engine {engine}: it has no candidate for this model on {self.device}. "
                + suggest_choice(engine, known)
            )
        allowed = [one for one in candidates if not engines or one.variant["engine"] in engines]
        refine = partial(list_refinements, info=info, draft=draft)
        return Policy(SearchState(), allowed, refine, is_batched, _list_unbuilt_engines())

    def run(self, report: Callable[[str], None]) -> None:
        """Search until the deadline. `report` gets each line of progress."""
        runner, state = self.runner, self.policy.state
        if (
            any(runner.directory.glob("results.*"))
            and not (runner.directory / sweeps.SEARCH_FILE).exists()
        ):
            raise UserError(
                f"{runner.directory} holds another sweep's results. Set another --name."
            )
        with translate_write_errors(runner.directory), _lock_directory(runner.directory):
            self._load_state()
            if state.evaluations:
                report(f"Continuing an earlier search of {len(state.evaluations)} candidates.")
            write_atomically(runner.directory / sweeps.SEARCH_FILE, self.prompts.search)
            write_atomically(runner.directory / sweeps.HELD_OUT_FILE, self.prompts.held_out)

            def run_step(step: Step, timeout_s: float) -> Outcomes:
                report(wording.describe_step(step))
                return runner.run_step(step, timeout_s)

            request = self.request
            steps = run_search(
                self.policy, run_step, request.budget_s, request.deadline, self.clock
            )
            try:
                self._save_answer()
                for step, outcomes in steps:
                    self._save_answer()
                    report(f"  {wording.describe_outcomes(step, outcomes)}")
            except KeyboardInterrupt:  # which may have come between two of the answer's files
                self._save_answer()
                raise

    def render_summary(self) -> str:
        """The table of candidates, the answer, and where its files are."""
        policy, directory = self.policy, Path(os.path.relpath(self.runner.directory))
        lines = ["", wording.render_table(policy), "", wording.describe_answer(policy)]
        if policy.plan_confirmation() or policy.propose_step():
            lines.append("The search is not finished. The same command continues it.")
        lines += ["", f"Config: {directory / sweeps.WINNER_FILE}"]
        lines += [f"Report: {directory / 'report.html'}"] if policy.select_answer() else []
        return "\n".join(lines)

    def _load_state(self) -> None:
        """Continue from the stored state if it describes this search, and otherwise start anew."""
        state, directory = self.policy.state, self.runner.search_directory
        with suppress(OSError, ValueError):
            if (stored := read_json(directory / STATE_FILE, SearchState)).key == state.key:
                state.evaluations = stored.evaluations
                state.schedule_retries()
        if not state.evaluations:
            _check_budget(self.request.budget_s, self.source, self.runner, self.device)
            shutil.rmtree(directory, ignore_errors=True)

    def _save_answer(self) -> None:
        write_atomically(self.runner.search_directory / STATE_FILE, to_json(self.policy.state))
        answer = self.policy.select_answer()
        winner = answer.candidate if answer else self.fallback
        step = (answer and answer.held_out_step) or Step(Stage.VALIDATED, (winner,))
        comment = (
            f"Written by `gensweep tune` for {get_machine().hardware}.\n"
            f"{wording.describe_answer(self.policy)}"
        )
        if self.saved_answer != (step, comment):
            self.runner.write_answer(step, winner, comment)
            self.saved_answer = step, comment


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    lock = FileLock(directory.with_name(f".{directory.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"another `gensweep tune` is writing {directory}. Wait for it, or set --name."
        ) from None
    try:
        yield
    finally:
        lock.release()


def _shorten_model(model: Settings) -> str | Settings:
    return model["source"] if len(model) == 1 else model


def _create_runner(
    config: Sweep, info: ModelInfo, directory: Path, cache_dir: Path
) -> sweeps.StepRunner:
    (workload,) = config.workloads.values()
    new_tokens = workload.max_new_tokens[0] or 0
    settings: Settings = {"max_new_tokens": new_tokens, "objective": workload.objective}
    if info.context and new_tokens >= info.context:
        raise UserError(
            f"--max-new-tokens {new_tokens}: the model's context is {info.context}. Lower it."
        )
    if info.context and info.context <= SHORT_CONTEXT:
        settings["max_input_tokens"] = info.context - new_tokens * (not info.encoder_decoder)
    models = {
        key: _shorten_model(model.model_dump(exclude_defaults=True))
        for key, model in config.models.items()
    }
    assert config.quality
    measure = config.measure.model_dump(exclude_defaults=True)
    quality = {"level": config.quality.level}
    return sweeps.StepRunner(directory, cache_dir, models, settings, measure, quality)


def _list_unbuilt_engines() -> frozenset[str]:
    selector = EnvironmentSelector()
    builds = {
        name: selector.builds.get(selector.select(EnvironmentRequest((name,)))) for name in BUILT_IN
    }
    return frozenset(
        name
        for name, build in builds.items()
        if build and build.cmake_arguments and not is_reusable(build.directory)
    )


def _check_budget(budget_s: float, source: Source, runner: sweeps.StepRunner, device: str) -> None:
    # Outside the cache: without the machine's lock, this figure must not reach any results.
    with tempfile.TemporaryDirectory() as directory:
        bandwidth = measure_bandwidth_mb_per_s(Path(directory), "cpu") or math.inf
    call_count = 2 * (sweeps.SEARCH_SAMPLE + sweeps.HELD_OUT_SAMPLE)
    token_count = call_count * runner.workload["max_new_tokens"]
    least_s = estimate_least_budget_s(source.parameters, bandwidth, token_count, device != "cpu")
    if budget_s < least_s:
        minutes = math.ceil(1.2 * least_s / 60)  # the next call measures the bandwidth again
        raise UserError(
            f"--budget is {budget_s:g} s, but exporting, timing and judging one candidate of this "
            f"model takes about {least_s:.0f} s here. Use --budget {minutes}m or more."
        )
