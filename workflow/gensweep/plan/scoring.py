"""Planning the untimed generation that `score_sample` asks for."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from gensweep.config.sweep import Sweep
from gensweep.runtime.interpreter import get_installed_version
from gensweep.specs.cells import Trial
from gensweep.specs.stages import ScoringSpec
from gensweep.specs.targets import Runner
from gensweep.store.cache import get_entry_path
from gensweep.store.code_digest import WORKER, digest_modules


def needs_task_scores(config: Sweep) -> bool:
    """With `quality: false`, outputs are scored only if another setting asks for it."""
    return (
        bool(config.quality)
        or any(one.metric or one.reference or one.score_sample for one in config.datasets.values())
        or any(one.min_task_score for one in config.workloads.values())
    )


@dataclass
class ScoringPlanner:
    """For one model. Cells that differ only in threads or load share their untimed outputs."""

    cache_dir: Path
    specs: dict[str, ScoringSpec] = field(default_factory=dict)  # by `output_key`

    def add_trial(self, runner: Runner, output_key: str, trial: Trial) -> Trial:
        """`trial`, which names the untimed prompts and sample, with its entry as `timing`."""
        trial = replace(trial, timing=Path(), check=None, load=None, times_refresh=False)
        assert trial.sample
        entry = get_entry_path(
            self.cache_dir,
            "score_records",
            runner.target.name,
            output_key,
            replace(trial, prompts=Path(trial.prompts.name), sample=Path(trial.sample.name)),
            digest_modules("stages.score_records", WORKER),
            get_installed_version("sacrebleu"),
        )
        trial = replace(trial, timing=entry)
        trials = self.specs.setdefault(output_key, ScoringSpec(runner, [])).trials
        if trial not in trials:
            trials.append(trial)
        return trial

    def list_specs(self) -> list[ScoringSpec]:
        """A job for each loaded model."""
        return [
            replace(spec, trials=sorted(spec.trials, key=lambda trial: trial.timing))
            for spec in self.specs.values()
        ]
