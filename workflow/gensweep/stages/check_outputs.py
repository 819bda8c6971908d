"""Score the outputs that were timed against the dataset's references."""

from functools import partial
from pathlib import Path

from gensweep.core.records import Check, Output, Prompt, Timing
from gensweep.data.metrics.task import compute_task_scores
from gensweep.data.record import Sample
from gensweep.data.stop_strings import decode_until_stop
from gensweep.specs.cells import Trial
from gensweep.specs.job import Job
from gensweep.specs.stages import TimingSpec
from gensweep.store.cache import build_entry, read_record


def check_outputs(spec: TimingSpec, job: Job) -> None:
    """Store the task scores of each trial."""
    for trial in spec.trials:
        assert trial.check
        build_entry(trial.check, partial(_check_trial, trial, spec.runner.target.tokenizer))


def _check_trial(trial: Trial, tokenizer_entry: Path, _: Path) -> Check:
    return Check(score_outputs(trial, read_record(trial.timing, Timing).outputs, tokenizer_entry))


def score_outputs(trial: Trial, outputs: list[Output], tokenizer_entry: Path) -> list[float | None]:
    """A score for each output, or none at all if the trial's dataset has no metric."""
    assert trial.sample
    sample = read_record(trial.sample, Sample)
    if not sample.metric:
        return []
    pairs = [
        (sample.records[o.prompt], decode_until_stop(tokenizer_entry, o.tokens, trial.stop))
        for o in outputs
    ]
    prompts = read_record(trial.prompts, list[Prompt])
    return compute_task_scores(sample.metric, pairs, [prompts[o.prompt].text for o in outputs])
