"""What stages store. Measurements stay raw: every figure is derived from them later."""

from dataclasses import dataclass, field
from typing import Any

from gensweep.core.machine import Machine
from gensweep.core.tokens import Tokens


@dataclass(frozen=True)
class Prompt:
    """An encoded prompt."""

    record: int  # the dataset record's id; negative for a built-in prompt
    tokens: Tokens
    text: str
    truncated: bool = False
    messages: list[dict[str, Any]] | None = None  # what `text` renders, if by a chat template
    tools: list[dict[str, Any]] | None = None


@dataclass(frozen=True)
class Sequence:
    """One request within a call."""

    prompt: int  # its index in the prompt set
    prompt_tokens: int
    output_tokens: int
    token_times_s: list[float] | None  # since the call began or, under load, since it was due
    # Only for a server:
    due_s: float = 0  # since the run began
    seconds: float | None = None  # from then until its end
    lag_s: float = 0  # from then until it was sent
    cached_tokens: int | None = None
    error: str | None = None


@dataclass
class Call:
    """One call to an engine or, under load, one window of a run with the requests due in it."""

    batch: int
    started_s: float
    seconds: float
    sequences: list[Sequence]
    other_load: float = 0.0
    disturbed: bool = False
    speculation: dict[str, int] | None = None  # proposed, accepted and steps
    power_w: float | None = None  # the GPU's mean
    compiled: bool = False  # the engine compiled or captured for a new shape in this call
    phase: str = "timed"
    round: int = 0
    missed_stop: bool = False  # it did not end at the step where stop strings ended every row
    arrived_tokens: int | None = None  # a window's, whichever request they belong to

    @property
    def is_preparation(self) -> bool:
        """Whether it did work that later calls of its batch will not."""
        return self.compiled or self.missed_stop

    @property
    def tokens(self) -> int:
        """Tokens produced."""
        if self.arrived_tokens is not None:
            return self.arrived_tokens
        return sum(sequence.output_tokens for sequence in self.sequences)


def select_timed(calls: list[Call]) -> list[Call]:
    """The calls that are neither warm-up nor retaken."""
    return [call for call in calls if call.phase == "timed"]


EMPTY_STOP = "empty"  # a finish reason: a stop string came first, and the server hid its tokens


@dataclass(frozen=True)
class Output:
    """One generated sequence."""

    prompt: int
    tokens: Tokens
    finish_reason: str | None = None  # "stop" or "length", where the tokens alone do not show it
    tagged_prompt: Tokens | None = None  # what was sent, if that differs from the prompt
    logprobs: list[float] | None = None  # of each token, as `Decoding.logprobs` defines them


@dataclass(frozen=True)
class LoadPoint:
    """One run at one concurrency or request rate."""

    load: float
    windows: list[Call]
    client_lag_s: float
    backlog_growth: float = 0  # of an open loop's queue, ÷ what chance allows


@dataclass(frozen=True)
class Timing:
    """One cell's calls."""

    measured_at: str
    machine: Machine
    allocation: str | None
    bandwidth_mb_per_s: float | None
    threads: int
    settings: dict[str, Any]
    load_s: float | None
    peak_rss_mb: float | None
    peak_vram_mb: float | None
    calls: list[Call]
    outputs: list[Output]
    disturbed: bool
    snippet: str | None = None  # loads the artifact with the settings that were timed
    stopped_narrow: bool = False  # sampling ended because its interval had become narrow
    versions: dict[str, str] = field(default_factory=dict)  # as the engine's process read them
    gpu: str | None = None  # the name of the one that the engine used
    other_outputs: list[Output] = field(default_factory=list)  # timed, and unlike all `outputs`
    load_points: list[LoadPoint] = field(default_factory=list)  # the last one's windows are `calls`
    refreshes: list[Call] = field(default_factory=list)  # timed ones; they have no sequences

    @property
    def timed(self) -> list[Call]:
        """The calls that count."""
        return select_timed(self.calls)

    @property
    def needs_retry(self) -> bool:
        """Whether the next run should time the cell again."""
        return self.disturbed


@dataclass(frozen=True)
class Round:
    """One confirm round: each finalist's calls in a fresh process, by its measurement."""

    machine: Machine
    calls: dict[str, list[Call]]
    failures: dict[str, str]
    disturbed: bool

    @property
    def needs_retry(self) -> bool:
        """Whether the next run should run it again."""
        return self.disturbed or bool(self.failures)


@dataclass(frozen=True)
class JudgedOutput:
    """The source model's view of one output."""

    record: int  # as `Prompt.record`
    tokens: Tokens
    # By position: the source's best logit minus that of the token written. For a sampled token,
    # how far it lies outside what the source could plausibly draw.
    gaps: list[float]
    logit_scale: float  # the median size of the best logit, which decides its rounding
    adapter_positions: list[int] | None = None  # where the adapter overrules the base model
    surprise_excess: float = 0  # Σ of −log p − entropy over sampled tokens; 0 is expected
    surprise_variance: float = 0  # the variance of that sum
    likelihood_deficit: float | None = None  # the source's beam's mean log p minus this one's
    kl_sum: float = 0
    kl_positions: int = 0


@dataclass(frozen=True)
class Evidence:
    """A cell's timed outputs with any greedy twin, or one supplement of further outputs."""

    reference_precision: str
    greedy: list[JudgedOutput]
    sampled: list[JudgedOutput] = field(default_factory=list)
    beams: list[JudgedOutput] = field(default_factory=list)
    log_ratios: list[float] = field(default_factory=list)  # by token: source − cell `logprobs`


@dataclass(frozen=True)
class Check:
    """The score of each timed output against its record's reference."""

    task_scores: list[float | None] = field(default_factory=list)


@dataclass(frozen=True)
class Scoring:
    """The untimed outputs for `score_sample`, and the score of each."""

    outputs: list[Output]
    task_scores: list[float | None]
