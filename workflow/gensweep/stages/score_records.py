"""Generate and score the records that `score_sample` adds, on the cell's own path but untimed."""

from functools import partial
from pathlib import Path

from gensweep.config.sweep import Measure
from gensweep.core.formatting import format_count
from gensweep.core.records import Output, Scoring
from gensweep.measure.caller import Caller
from gensweep.measure.readiness import check_runner, load_batches
from gensweep.measure.server_caller import ServerCaller
from gensweep.runtime.server_worker import ServerWorker
from gensweep.runtime.supervisor import Supervisor
from gensweep.specs.cells import Trial
from gensweep.specs.job import Job
from gensweep.specs.stages import ScoringSpec
from gensweep.stages.check_outputs import score_outputs
from gensweep.store.cache import build_entry


def score_records(spec: ScoringSpec, job: Job) -> None:
    """Store a scoring for each trial. A failure is stored too, and reported against its cells."""
    with Supervisor(spec.runner, job, job.threads) as supervisor:
        for trial in spec.trials:
            build_entry(trial.timing, partial(_score_trial, supervisor, trial))


def _score_trial(supervisor: Supervisor, trial: Trial, _: Path) -> Scoring:
    runner = supervisor.runner
    outputs = _generate_outputs(supervisor, trial)
    scores = score_outputs(trial, outputs, runner.target.tokenizer)
    if outputs:
        record_count = format_count(len({output.prompt for output in outputs}), "more record")
        supervisor.job.print_status(f"Scored {runner.label} on {record_count}")
    return Scoring(outputs, scores)


def _generate_outputs(supervisor: Supervisor, trial: Trial) -> list[Output]:
    check_runner(supervisor.runner)
    if not (batches := load_batches(trial, supervisor.runner)):
        return []
    measure = Measure().model_copy(update={"call_timeout": supervisor.job.call_timeout_s})
    supervisor.select_trials([trial])
    with supervisor.use_worker() as worker:
        if isinstance(worker, ServerWorker):
            server_caller = ServerCaller(worker, trial, batches, measure)
            server_caller.send_plain_prompts(trial.batch_size)
            return server_caller.list_outputs()[0]
        caller = Caller(worker, batches, measure)
        for index in range(len(batches)):
            caller(index)
        return caller.list_outputs()[0]
