"""What must hold before an engine is started for a trial."""

from gensweep.core.errors import Unsupported
from gensweep.core.records import Prompt
from gensweep.data import tokenizer
from gensweep.measure.batches import Batch, get_context_overflow, make_batches
from gensweep.specs.cells import Trial
from gensweep.specs.targets import Export, Runner
from gensweep.store.cache import read_record


def check_runner(runner: Runner) -> None:
    """Raises what stopped an export, or that the draft cannot serve."""
    for artifact in runner.exports:
        read_record(artifact.entry, Export)
        if not tokenizer.has_same_vocabulary(runner.target.tokenizer, artifact.tokenizer):
            raise Unsupported(
                "the draft has another vocabulary (its tokenizer gives other ids); "
                "choose a draft from the same family"
            )


def load_batches(trial: Trial, runner: Runner) -> list[Batch]:
    """The trial's batches, if they all fit the model's context."""
    batches = make_batches(read_record(trial.prompts, list[Prompt]), trial)
    for batch in batches:
        for artifact in runner.artifacts:
            lengths = batch.shape[1], batch.decoding.max_new_tokens
            if reason := get_context_overflow(artifact.setup.model, *lengths):
                raise Unsupported(f"{reason}; set max_input_tokens, or ask for fewer new tokens")
    return batches
