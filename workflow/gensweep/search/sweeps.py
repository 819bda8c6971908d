"""Each step as a plain config, run by `run_sweep`; and the answer's files in results/<name>/."""

import json
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from gensweep.analysis.frames import Results
from gensweep.config.candidates import Candidate, Settings
from gensweep.core.errors import UserError
from gensweep.launch.api import run_sweep
from gensweep.measure.rounds import MIN_ROUND_BATCHES, MIN_ROUND_S
from gensweep.plan.graph import get_jobs_directory
from gensweep.search.state import Outcome, Outcomes, Stage, Step
from gensweep.store.cache import compute_digest, write_atomically

SEARCH_FILE, HELD_OUT_FILE, WINNER_FILE = "search.jsonl", "held_out.jsonl", "winner.yaml"
RESULT_FILES = (
    "results.json",
    "results.csv",
    "samples.csv",
    "outputs.csv",
    "summary.md",
    "report.html",
)
JOB_FILES = ("*/*.spec", "*/*.wiring")  # through which `gensweep ship` finds a cell's export
SEARCH_SAMPLE, HELD_OUT_SAMPLE = 6, 8
BATCHED_SAMPLE = 32  # where the batch size is searched
MAX_SECONDS = 5  # of repeats; paired rounds, not the survey, give the verdict


@dataclass(frozen=True)
class StepRunner:
    """Runs steps in workspaces under `directory`, all on one cache."""

    directory: Path  # results/<name>/
    cache_dir: Path
    models: Settings
    workload: Settings
    measure: Settings
    quality: Settings

    @property
    def search_directory(self) -> Path:
        """Where the steps' own results and the search's state are."""
        return self.directory / "search"

    def build_config(self, step: Step, directory: Path) -> Settings:
        """The step's sweep. `directory` is where the prompt files are."""
        is_held_out = step.stage >= Stage.VALIDATED
        sample = HELD_OUT_SAMPLE if is_held_out else SEARCH_SAMPLE
        dataset = {
            "path": str(directory / (HELD_OUT_FILE if is_held_out else SEARCH_FILE)),
            "sample": BATCHED_SAMPLE if self.workload["objective"] == "throughput" else sample,
        }
        sizes = list(dict.fromkeys(candidate.batch_size for candidate in step.candidates))
        batch_size = sizes if len(sizes) > 1 else sizes[0]
        # A `tuned` export aims at the config's gate, and at the strict one if there is none.
        needs_gate = step.candidates[0].is_tuned and self.quality["level"] != "strict"
        return {
            "name": self.directory.name,
            "models": self.models,
            "datasets": {"prompts": dataset},
            "variants": {_name_variant(one, step): one.variant for one in step.candidates},
            "workloads": {
                "prompts": {"dataset": "prompts", **self.workload, "batch_size": batch_size}
            },
            "measure": {"max_seconds": MAX_SECONDS, **self.measure},
            "quality": (step.stage > Stage.TIMED or needs_gate) and self.quality,
            "confirm": step.stage == Stage.CONFIRMED,
        }

    def get_workspace(self, step: Step) -> Path:
        """A step that can give the answer keeps its own, so `gensweep clean` spares its exports."""
        if step.stage < Stage.VALIDATED:
            return self.search_directory / "survey"
        return self.search_directory / f"{step.stage.name.lower()}-{compute_digest(step)[:8]}"

    def run_step(self, step: Step, timeout_s: float) -> Outcomes:
        """Each candidate's outcome. A sweep that writes no results fails the step's last one."""
        workspace = self.get_workspace(step)
        config = self.build_config(step, self.directory) | {"cache_dir": self.cache_dir}
        try:
            results = run_sweep(
                config,
                workspace,
                options=["--until", "aggregate"] if step.stage < Stage.VALIDATED else [],
                timeout_s=timeout_s,
                log_file=workspace / "sweep.log",
            )
        except UserError as error:
            return {step.candidates[-1].name: Outcome({"status": "failed", "reason": str(error)})}
        return {one.name: _read_outcome(results, one, step) for one in step.candidates}

    def write_answer(self, step: Step, winner: Candidate, comment: str) -> None:
        """Copy the results of the answer's `step`, if it has run, and write its config."""
        workspace, jobs = self.get_workspace(step), get_jobs_directory(self.directory.name)
        source = workspace / "results" / self.directory.name
        _mirror_files(source, self.directory, RESULT_FILES)
        _mirror_files(workspace / jobs, jobs, JOB_FILES)
        if (source / "history").exists():
            shutil.copytree(source / "history", self.directory / "history", dirs_exist_ok=True)
        if winner == step.candidates[0]:  # its rivals gained nothing
            step = Step(Stage.VALIDATED, (winner,))
        # Through JSON, since YAML would write a mapping that occurs twice as an alias.
        config = json.loads(json.dumps(self.build_config(step, Path())))
        text = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, allow_unicode=True)
        header = "".join(f"# {line}\n" for line in comment.splitlines())
        self._write_winner(f"{header}\n{text}".encode())

    def _write_winner(self, content: bytes) -> None:
        """A config that the user has edited since the last answer is kept under another name."""
        file, copy = self.directory / WINNER_FILE, self.directory / f".{WINNER_FILE}"
        if file.exists() and (not copy.exists() or copy.read_bytes() != file.read_bytes()):
            names = (file.with_stem(f"winner-edited-{number}") for number in count(1))
            file.rename(next(name for name in names if not name.exists()))
        write_atomically(copy, content)
        write_atomically(file, content)


def _mirror_files(source: Path, target: Path, patterns: tuple[str, ...]) -> None:
    """Make the files under `target` that match a pattern the same as those under `source`."""
    for pattern in patterns:
        copies = {target / file.relative_to(source): file for file in source.glob(pattern)}
        for outdated in set(target.glob(pattern)) - copies.keys():
            outdated.unlink()
        for copy, file in copies.items():
            write_atomically(copy, file.read_bytes())


def _name_variant(candidate: Candidate, step: Step) -> str:
    """The batch size belongs to the workload, so candidates may share a variant."""
    first = next(one for one in step.candidates if one.variant == candidate.variant)
    return first.name.removesuffix(f"_batch_{first.batch_size}")


def _read_outcome(results: Results, candidate: Candidate, step: Step) -> Outcome:
    rows: list[dict[str, Any]] = json.loads(
        results.cells.to_json(orient="records", date_format="iso")
    )
    key = _name_variant(candidate, step), candidate.batch_size
    row = next(row for row in rows if (row["variant"], row["batch_size"]) == key)
    if row["status"] != "ok":
        return Outcome(row)
    calls_s = results.samples.loc[results.samples["cell_id"] == row["cell_id"], "latency_ms"] / 1000
    timed_s = max(MIN_ROUND_S, MIN_ROUND_BATCHES * calls_s.mean())  # and as long to warm up
    return Outcome(row, row["load_s"] + calls_s.sum(), row["load_s"] + 2 * timed_s)
