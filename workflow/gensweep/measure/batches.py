"""How a cell's prompts become calls. Nothing here depends on the variant."""

import random
from dataclasses import dataclass, replace
from itertools import cycle, islice

from gensweep.core.errors import Unsupported
from gensweep.core.records import Prompt
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, ModelInfo
from gensweep.specs.cells import Trial

SUBSET_BATCHES = 4


@dataclass(frozen=True)
class Batch:
    """One call's input."""

    rows: list[int]  # indices in the prompt set
    prompts: list[Tokens]
    limits: list[int]  # new tokens that each row may have
    decoding: Decoding
    repeat_count: int = 0  # leading rows that the batch before it has too
    stop: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        """Sequences in flight, prompt width and total width: what decides memory."""
        width = max(map(len, self.prompts))
        sequences = len(self.rows) * self.decoding.num_beams
        return sequences, width, width + self.decoding.max_new_tokens


def make_batches(prompts: list[Prompt], trial: Trial) -> list[Batch]:
    """Batches of similar length, longest first. Prompts are repeated to fill every batch."""
    rows = [row for row in range(len(prompts)) for _ in range(trial.samples_per_prompt)]
    rows = list(islice(cycle(rows), max(len(rows), trial.batch_size)))
    rows.sort(key=lambda row: -len(prompts[row].tokens))
    batches: list[Batch] = []
    for start in range(0, len(rows), trial.batch_size):
        repeat_count = max(0, start + trial.batch_size - len(rows))
        chosen = rows[start - repeat_count :][: trial.batch_size]
        tokens = [prompts[row].tokens for row in chosen]
        limits = [_get_token_limit(len(prompt), trial) for prompt in tokens]
        seed = (trial.decoding.seed + len(batches)) % 2**31  # or rollouts would all be alike
        decoding = replace(trial.decoding, max_new_tokens=max(limits), seed=seed)
        batches.append(Batch(chosen, tokens, limits, decoding, repeat_count, trial.stop))
    return batches


def _get_token_limit(prompt_tokens: int, trial: Trial) -> int:
    if trial.max_total_tokens is None:
        return trial.decoding.max_new_tokens
    if prompt_tokens >= trial.max_total_tokens:
        raise Unsupported(
            f"a prompt of {prompt_tokens} tokens leaves no room under max_total_tokens "
            f"({trial.max_total_tokens}); raise that, or set max_input_tokens"
        )
    return min(trial.decoding.max_new_tokens, trial.max_total_tokens - prompt_tokens)


def get_context_overflow(model: ModelInfo, prompt_tokens: int, new_tokens: int) -> str | None:
    """Why these lengths do not fit the model, or None."""
    needed = max(prompt_tokens, new_tokens) if model.encoder_decoder else prompt_tokens + new_tokens
    if model.context is None or needed <= model.context:
        return None
    return f"{prompt_tokens} + {new_tokens} tokens is past the model's context of {model.context}"


def select_repeated_batches(batches: int) -> list[int]:
    """The batches that later passes and confirm rounds repeat, or take the first few of.

    The longest is last: warm-ups use it, so it cannot show what a new shape costs.
    """
    subset = random.Random(0).sample(range(batches), min(batches, SUBSET_BATCHES))
    return sorted(subset, key=lambda batch: not batch)
