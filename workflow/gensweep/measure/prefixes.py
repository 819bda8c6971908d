"""A call's token times also tell how long it would have taken with fewer new tokens."""

from collections.abc import Callable
from dataclasses import replace

from gensweep.core.records import Call
from gensweep.engines import BUILT_IN
from gensweep.specs.cells import Trial
from gensweep.specs.targets import Runner

# An engine may allocate its cache for the whole limit, which a shorter prefix would overstate.
MIN_PREFIX_SHARE = 0.25
MAX_DISAGREEMENT = 1.05


def can_truncate(runner: Runner, trial: Trial, calls: list[Call]) -> bool:
    """Whether a lower limit on new tokens would only end these calls earlier."""
    if runner.server or runner.speculation or trial.stop or runner.target.setup.has_fixed_shapes:
        return False
    if trial.decoding.logprobs:  # an engine may compute them all after its last token
        return False
    return runner.target.engine in BUILT_IN and all(map(_has_synchronous_rows, calls))


def _has_synchronous_rows(call: Call) -> bool:
    rows = [sequence.token_times_s or [] for sequence in call.sequences]
    if not all(rows):
        return False
    return all(max(row[0] for row in rows) < row[1] for row in rows if len(row) > 1)


def count_steps(call: Call) -> int:
    """The length of the call's longest output."""
    return max(sequence.output_tokens for sequence in call.sequences)


def truncate_call(call: Call, token_count: int) -> Call:
    """`call` as if `token_count` had been its limit. What followed its last token is kept."""
    rows = [sequence.token_times_s or [] for sequence in call.sequences]
    skipped_s = max(row[-1] for row in rows) - max(row[:token_count][-1] for row in rows)
    sequences = [
        replace(one, output_tokens=len(row[:token_count]), token_times_s=row[:token_count])
        for one, row in zip(call.sequences, rows, strict=True)
    ]
    return replace(call, seconds=call.seconds - skipped_s, sequences=sequences)


def get_family_key(trial: Trial) -> str:
    """The same for grid cells of a runner that differ only in their number of new tokens."""
    if not (trial.is_grid and trial.decoding.force_length):
        return trial.measurement
    decoding = replace(trial.decoding, max_new_tokens=0)
    return repr((trial.prompts, decoding, trial.batch_size, trial.samples_per_prompt))


def derive_calls(longer: list[Call], token_count: int) -> list[Call]:
    """A longer cell's calls as calls of `token_count` tokens, if they can stand for those."""
    is_usable = all(
        not call.batch
        and not call.disturbed
        and call.power_w is None  # a GPU's mean power differs between prefill and decoding
        and MIN_PREFIX_SHARE * count_steps(call) <= token_count <= count_steps(call)
        for call in longer
    )
    if not longer or not is_usable:
        return []
    end_s = longer[-1].started_s + longer[-1].seconds
    return [
        replace(truncate_call(call, token_count), started_s=call.started_s - end_s)
        for call in longer
    ]


def is_derived(call: Call) -> bool:
    """Derived calls were made before their cell's first own call."""
    return call.started_s < 0


class PrefixReplay:
    """Makes a cell's own calls until one takes as long as the `derived` ones, and then uses those.

    Two own calls that both disagree show that this engine's prefixes do not stand for calls.
    """

    def __init__(self, call: Callable[[int], Call], derived: list[Call]) -> None:
        self.call, self.derived = call, list(derived)
        self.trials_left, self.has_agreed = 2, False

    def __call__(self, batch: int) -> Call:
        if self.has_agreed and self.derived:
            return self.derived.pop(0)
        call = self.call(batch)
        if self.derived and self.trials_left and not batch:
            seconds = [one.seconds for one in self.derived]
            low_s, high_s = min(seconds) / MAX_DISAGREEMENT, max(seconds) * MAX_DISAGREEMENT
            self.has_agreed = low_s <= call.seconds <= high_s
            self.trials_left -= 1
        return call
