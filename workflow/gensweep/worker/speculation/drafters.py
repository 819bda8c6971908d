"""The drafters, and the acceptance rate that each estimates within one call."""

from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Engine, Session
from gensweep.worker.speculation.token_selection import TokenSelector

PRIOR_WEIGHT = 3  # observations that a prior is worth
NGRAM_PRIORS = {2: 0.3, 3: 0.5, 4: 0.65, 6: 0.85}  # by the length of the match
MARGINS = (0.5, 1.0, 2.0, 3.5)  # the draft's lead over its second choice, in logits
MARGIN_SHARES = (0.12, 0.09, 0.13, 0.16, 0.5)
# The acceptance rate, by the token's margin. The first two rows were measured on SmolLM2.
DRAFT_KINDS = np.array(
    [
        [0.53, 0.69, 0.89, 0.98, 0.998],  # a quantized copy of the target
        [0.37, 0.55, 0.70, 0.90, 0.995],  # a smaller model of its family
        [0.20, 0.30, 0.45, 0.65, 0.85],  # a distant one
        [0.02, 0.02, 0.02, 0.02, 0.02],  # a useless one
    ]
)
KIND_SHARES = (0.4, 0.4, 0.1, 0.1)
FORGETTING_RATE = 0.002  # per proposal, since the acceptance rate varies between passages


@dataclass(frozen=True)
class DraftToken:
    """A proposed token, its acceptance probability, and its drafter's callback for the outcome."""

    token: int
    probability: float
    record_outcome: Callable[[bool], None] = lambda _: None


class NgramDrafter:
    """Proposes what followed the longest recent match of the last few tokens."""

    def __init__(self, prompt: Tokens) -> None:
        self.tokens: Tokens = []
        self.next_tokens: dict[tuple[int, ...], int] = {}
        self.accepted = {length: prior * PRIOR_WEIGHT for length, prior in NGRAM_PRIORS.items()}
        self.attempts = dict.fromkeys(NGRAM_PRIORS, PRIOR_WEIGHT)
        for token in prompt:
            self._index_token(token)

    def observe_token(self, token: int) -> None:
        """Index the target's next token, and count whether lookup would have proposed it."""
        if match := self._find_match(self.tokens):
            self.attempts[len(match)] += 1
            self.accepted[len(match)] += self.next_tokens[match] == token
        self._index_token(token)

    def propose_token(self, proposed: Tokens) -> DraftToken | None:
        """The token to follow the text and then `proposed`, if that ending has been seen before."""
        match = self._find_match(self.tokens[-max(NGRAM_PRIORS) :] + proposed)
        if not match:
            return None
        return DraftToken(
            self.next_tokens[match], self.accepted[len(match)] / self.attempts[len(match)]
        )

    def _find_match(self, context: Tokens) -> tuple[int, ...] | None:
        endings = (tuple(context[-length:]) for length in reversed(NGRAM_PRIORS))
        return next((ending for ending in endings if ending in self.next_tokens), None)

    def _index_token(self, token: int) -> None:
        for length in NGRAM_PRIORS:
            if length <= len(self.tokens):
                self.next_tokens[tuple(self.tokens[-length:])] = token
        self.tokens.append(token)


class ModelDrafter:
    """Drafts with a smaller model, which reads the prompt only when first asked."""

    def __init__(
        self, engine: Engine, prompt: Tokens, capacity: int, selector: TokenSelector
    ) -> None:
        self.engine, self.prompt, self.capacity, self.selector = engine, prompt, capacity, selector
        self.session: Session | None = None
        self.cached_tokens: Tokens = []  # what the session holds beyond the prompt
        self.posterior = np.array(KIND_SHARES)  # the probability of each row of DRAFT_KINDS
        self.margin_counts = PRIOR_WEIGHT * np.array(MARGIN_SHARES)

    @property
    def probability(self) -> float:
        """The acceptance probability before a token's margin is known."""
        return float(self.posterior @ DRAFT_KINDS @ self.margin_counts / self.margin_counts.sum())

    def propose_token(self, context: Tokens, new: Tokens) -> DraftToken:
        """The token to follow `context`, whose generated part is `new`."""
        if self.session is None:
            self.session = self.engine.session(self.prompt, self.capacity)
        kept = min(len(self.cached_tokens), len(new) - 1)
        if self.cached_tokens[:kept] != new[:kept]:
            kept = next(index for index in range(kept) if self.cached_tokens[index] != new[index])
        if kept < len(self.cached_tokens):
            self.session.rewind(len(self.cached_tokens) - kept)
        self.session.append(new[kept:])
        self.cached_tokens = list(new)

        ranking = self.selector.compute_ranking(self.session.logits()[0], context)
        token = int(ranking.argmax())
        second = max(
            ranking[:token].max(initial=-np.inf), ranking[token + 1 :].max(initial=-np.inf)
        )
        margin = bisect(MARGINS, ranking[token] - second)
        probability = float(self.posterior @ DRAFT_KINDS[:, margin])
        return DraftToken(token, probability, partial(self._record_outcome, margin))

    def _record_outcome(self, margin: int, accepted: bool) -> None:
        self.margin_counts[margin] += 1
        posterior = self.posterior * (
            DRAFT_KINDS[:, margin] if accepted else 1 - DRAFT_KINDS[:, margin]
        )
        self.posterior = posterior / posterior.sum() * (
            1 - FORGETTING_RATE
        ) + FORGETTING_RATE / len(posterior)
