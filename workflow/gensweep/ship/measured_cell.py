"""Finding a cell's plan among its sweep's job files, and its records in the cache."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gensweep.analysis.document import Document
from gensweep.core.errors import EngineFailure, UserError
from gensweep.core.records import Prompt, Timing
from gensweep.data.record import Record, Sample
from gensweep.plan.graph import get_jobs_directory
from gensweep.runtime.builder import EnvironmentBuild
from gensweep.specs.cells import Trial
from gensweep.specs.inputs import EncodingSpec, PromptSet
from gensweep.specs.job import read_wiring
from gensweep.specs.stages import SweepSpec, TimingSpec
from gensweep.specs.targets import Runner
from gensweep.store.cache import is_reusable, read_json, read_record
from gensweep.store.fingerprint import FileFingerprint

RERUN = "Run the sweep again, which redoes only what is missing, and then ship."


@dataclass(frozen=True)
class MeasuredCell:
    """A timed cell, with all that went into it."""

    row: dict[str, Any]  # as in results.csv
    runner: Runner
    trial: Trial
    timing: Timing
    prompts: list[Prompt]
    prompt_set: PromptSet
    tokenizer_source: Path
    dataset: dict[str, Any]  # its section of the config; empty without one
    records: list[Record]
    build: EnvironmentBuild | None  # of the engine's environment, if gensweep manages that
    private_paths: list[Path]  # the sweep's prompt files and results, which are never copied


def load_measured_cell(results: Path, document: Document, index: int) -> MeasuredCell:
    """Raises UserError unless the cache still holds exactly what the results describe."""
    row, detail = document["cells"][index], document["details"][index]
    jobs = _find_jobs_directory(results, document)
    outdated = UserError(
        f"{results} does not describe the latest run of its sweep. Finish that run, and ship "
        "from its results directory."
    )
    plans = [plan for _, plan in _read_specs(jobs, "aggregate", SweepSpec)]
    found = [(p, one) for p in plans for one in p.listings if one.cell.id == row["cell_id"]]
    if not found or not (trial := found[0][1].cell.trial):
        raise outdated
    (plan, listing), runner = found[0], found[0][1].cell.runner
    if not detail.get("measurement", "").startswith(f"{trial.measurement}@"):
        raise outdated

    entries = [trial.timing, trial.prompts, runner.target.tokenizer, *filter(None, [trial.sample])]
    for entry in [*entries, *(artifact.entry for artifact in runner.exports)]:
        if not (entry / "entry.json").exists():
            raise UserError(f"the cache no longer has {entry}. {RERUN}")
    for artifact in runner.exports:
        if not is_reusable(artifact.entry):
            raise UserError(f"{artifact.entry} is damaged. {RERUN}")
    try:
        timing, prompts = (
            read_record(trial.timing, Timing),
            read_record(trial.prompts, list[Prompt]),
        )
        records = read_record(trial.sample, Sample).records if trial.sample else []
    except EngineFailure as error:
        raise UserError(str(error)) from None
    if detail["measurement"] != f"{trial.measurement}@{timing.measured_at}":
        raise outdated
    encoding, prompt_set = next(
        (spec, one)
        for _, spec in _read_specs(jobs, "encode_prompts", EncodingSpec)
        for one in spec.sets
        if one.entry == trial.prompts
    )
    for path in [
        encoding.source,
        *filter(None, [runner.base]),
        *(one.path for one in runner.artifacts),
    ]:
        if not path.exists():
            raise UserError(f"{path} no longer exists. {RERUN}")
    _check_user_files(jobs, trial)
    builds = (build for _, build in _read_specs(jobs, "build_environment", EnvironmentBuild))
    datasets = plan.config["datasets"]
    return MeasuredCell(
        row=row,
        runner=runner,
        trial=trial,
        timing=timing,
        prompts=prompts,
        prompt_set=prompt_set,
        tokenizer_source=encoding.source,
        dataset=datasets.get(listing.point["dataset"], {}),
        records=records,
        build=next((build for build in builds if build.key == runner.environment.key), None),
        private_paths=[
            plan.directory.parent,
            *(Path(one["path"]) for one in datasets.values() if one["path"]),
        ],
    )


def _find_jobs_directory(results: Path, document: Document) -> Path:
    relative = get_jobs_directory(document["name"])
    if not document.get("redacted"):
        for parent in results.resolve().parents:
            if (parent / relative).is_dir():
                return parent / relative
    raise UserError(
        f"{results} has no job files beside it ({relative}), as when results are copied, merged "
        "or written by `gensweep baseline`. Ship from the sweep's own results directory, on the "
        "machine that measured it."
    )


def _read_specs[T](jobs: Path, stage: str, kind: type[T]) -> Iterator[tuple[Path, T]]:
    for file in sorted((jobs / stage).glob("*.spec")):
        try:
            yield file, read_json(file, kind)
        except ValueError:
            raise UserError(f"{file} is from another release of gensweep. {RERUN}") from None


def _check_user_files(jobs: Path, trial: Trial) -> None:
    """A local model, a plug-in or a supplied artifact is copied as it is now."""
    for file, spec in _read_specs(jobs, "measure_speed", TimingSpec):
        is_own = any(one.timing == trial.timing for one in spec.trials)
        for fields in read_wiring(file)["watched"] if is_own else ():
            try:
                FileFingerprint(**fields).check()
            except UserError:
                raise UserError(
                    f"{fields['path']} has changed since it was timed. {RERUN}"
                ) from None
