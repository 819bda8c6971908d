"""The limits of each `quality.level`. docs/method.md has the figures that they come from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Level:
    """A gap is the source model's best logit minus that of the token written."""

    min_top1: float
    gross_gap: float  # the source finds such a token e^gap times less likely than its own
    max_gross_share: float  # of outputs
    severe_gap: float  # one is enough to fail
    first_token_gap: float
    max_first_token_share: float  # of outputs whose first token has such a gap
    max_surprise_shift: float  # nats per sampled token
    max_beam_deficit: float  # nats per token
    min_adapter_kept: float
    min_task_drop: float  # a smaller loss does not block, however certain it is


LEVELS = {
    "strict": Level(0.95, 3, 0.01, 8, 0.5, 0.15, 0.1, 0.1, 0.75, 0.02),
    "balanced": Level(0.88, 6, 0.05, 12, 1.5, 0.25, 0.25, 0.25, 0.6, 0.05),
}
