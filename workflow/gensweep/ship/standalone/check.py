"""check.json: recorded outputs, and comparing and timing a shipped model against them."""

import time
from dataclasses import dataclass
from itertools import takewhile

from gensweep.core.records import Prompt
from gensweep.core.tokens import Tokens
from gensweep.measure.batches import Batch
from gensweep.ship.standalone.backends import Completion
from gensweep.ship.standalone.generator import Generator
from gensweep.ship.standalone.prompts import PromptInput
from gensweep.ship.standalone.settings import Settings

MIN_AGREEMENT = 0.95  # where rounding varies from run to run; the default gate's `min_top1`
MIN_TIMED_S, MAX_PASSES = 3, 10


@dataclass(frozen=True)
class CheckSet:
    """Batches with the outputs and the speed that they had on the measured machine."""

    prompts: list[Prompt]
    inputs: list[PromptInput]  # from which `prompts` were encoded; empty if only ids are known
    batches: list[Batch]
    expected: list[list[Tokens]]  # by prompt: every output that was recorded for it
    tokens_per_s: float | None = None
    is_from_sweep: bool = False  # `tokens_per_s` is from the sweep's own calls


@dataclass(frozen=True)
class Comparison:
    """How a pass over a `CheckSet` compares with its recorded outputs."""

    output_count: int
    identical_count: int
    agreement: (
        float  # the share of equal tokens, up to and including each output's first difference
    )
    is_exact: bool  # every output must be identical

    @property
    def is_reproduced(self) -> bool:
        """The verdict."""
        if self.is_exact:
            return self.identical_count == self.output_count
        return self.agreement >= MIN_AGREEMENT

    def describe(self, origin: str = "") -> str:
        """The counts, as a sentence without its period. `origin` says what was compared with."""
        text = f"{self.identical_count} of {self.output_count} outputs are identical{origin}"
        if self.identical_count == self.output_count or self.is_exact:
            return text
        return f"{text}, and {self.agreement:.1%} of tokens agree ({MIN_AGREEMENT:.0%} must)"


def is_deterministic(settings: Settings) -> bool:
    """Servers batch by arrival, and speculation and GPU kernels adapt to timings. A row that
    ends at a stop string changes what the rest of its batch is computed with."""
    ends_rows_early = bool(settings.stop) and settings.batch_size > 1
    is_adaptive = settings.server or settings.speculation or settings.model.setup.device != "cpu"
    return not (is_adaptive or ends_rows_early)


def compare_outputs(
    check_set: CheckSet, completions: list[Completion], settings: Settings
) -> Comparison:
    """Compare each completion with the nearest output that was recorded for its prompt."""
    eos_ids = settings.model.setup.model.eos_ids

    def normalize_tokens(tokens: Tokens) -> Tokens:  # some servers omit the end-of-sequence id
        return [token for token in tokens if token not in eos_ids]

    rows = [row for batch in check_set.batches for row in batch.rows]
    equal_count = identical_count = 0
    for row, completion in zip(rows, completions, strict=True):
        actual = normalize_tokens(completion.tokens)
        candidates = list(map(normalize_tokens, check_set.expected[row]))
        identical_count += actual in candidates
        equal_count += max(_count_common_prefix(actual, one) for one in candidates)
        equal_count += actual in candidates and not actual  # an empty reply is one decision
    agreement = equal_count / (equal_count + len(rows) - identical_count)
    return Comparison(len(rows), identical_count, agreement, is_deterministic(settings))


def _count_common_prefix(first: Tokens, second: Tokens) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))


def measure_tokens_per_s(generator: Generator, check_set: CheckSet) -> float:
    """Output tokens ÷ wall time. The batches must have run once, as a warm-up."""
    token_count, start = 0, time.perf_counter()
    for _ in range(MAX_PASSES):
        token_count += sum(one.token_count for one in generate_pass(generator, check_set))
        if time.perf_counter() - start >= MIN_TIMED_S:
            break
    return token_count / (time.perf_counter() - start)


def generate_pass(generator: Generator, check_set: CheckSet) -> list[Completion]:
    """Each batch once, and one at a time."""
    prompts = check_set.prompts
    return [
        one for batch in check_set.batches for one in generator.generate_batches(prompts, [batch])
    ]


def count_changed_prompts(generator: Generator, check_set: CheckSet) -> int:
    """How many of the inputs now get other token ids than were recorded."""
    return sum(
        generator.encoder.encode_prompt(index, one).tokens != check_set.prompts[index].tokens
        for index, one in enumerate(check_set.inputs)
    )
