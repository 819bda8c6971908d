"""The speculative loop: draft a few tokens, let the target verify them in one step, repeat."""

from typing import Any

import numpy as np

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, Engine, Mark, ModelInfo
from gensweep.engines.logprobs import compute_logprobs
from gensweep.worker.speculation.draft_policy import StepCosts, measure_step_seconds
from gensweep.worker.speculation.drafters import DraftToken, ModelDrafter, NgramDrafter
from gensweep.worker.speculation.token_selection import TokenSelector

FIRST_RETRY = 8  # tokens until a draft that stopped saving time is tried again
RETRY_GROWTH = 4  # each retry first prefills the tokens that the draft skipped


class Speculator(Engine):
    """Wraps a loaded target, and perhaps a draft, as an engine with the target's own output."""

    def __init__(
        self, target: Engine, draft: Engine | None, model: ModelInfo, max_draft: int, ngram: bool
    ) -> None:
        self.target, self.draft, self.model, self.ngram = target, draft, model, ngram
        draft_s = measure_step_seconds(draft, 1)[0] if draft else 0.0
        self.costs = StepCosts(measure_step_seconds(target, max_draft + 1), draft_s)
        self.speculation_counts: dict[str, int] = {}

    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        """One sequence. All that the loop learns about acceptance ends with the call."""
        (prompt,) = prompts
        state = _GenerationState(self, prompt, decoding)
        session = self.target.session(prompt, decoding.max_new_tokens)
        state.append_token(session.logits()[0])
        mark()
        counts = {"proposed": 0, "accepted": 0, "steps": 1}
        while len(state.new) < decoding.max_new_tokens and state.new[-1] not in self.model.eos_ids:
            proposals, verify_count = state.propose_tokens()
            session.append(
                [state.new[-1], *(proposal.token for proposal in proposals[:verify_count])]
            )
            before = len(state.new)
            accepted = state.verify_tokens(
                proposals, verify_count, session.logits(verify_count + 1)
            )
            mark(tokens=len(state.new) - before)
            if accepted < verify_count:
                session.rewind(verify_count - accepted)
            counts["proposed"] += verify_count
            counts["accepted"] += accepted
            counts["steps"] += 1
        self.speculation_counts, self.logprobs = counts, state.logprobs
        return [state.new]

    def read_logprobs(self) -> list[list[float]]:
        """The target's, whatever was drafted."""
        return [self.logprobs]

    def settings(self) -> dict[str, Any]:
        """The target's, with the step costs that decide how many tokens are drafted."""
        verify_ms = [round(1000 * seconds, 2) for seconds in self.costs.verify_s]
        costs = {"verify_step_ms": verify_ms, "draft_step_ms": round(1000 * self.costs.draft_s, 2)}
        return self.target.settings() | costs

    def synchronize(self) -> None:
        """Wait for the target's device."""
        self.target.synchronize()

    def count_compilations(self) -> int:
        """The target's and the draft's."""
        return sum(engine.count_compilations() for engine in (self.target, self.draft) if engine)

    def release_memory(self) -> None:
        """The target's and the draft's."""
        for engine in filter(None, (self.target, self.draft)):
            engine.release_memory()

    def peak_vram_mb(self) -> float | None:
        """The target's figure, which covers a draft on the same engine."""
        return self.target.peak_vram_mb()


class _GenerationState:
    """The state of one call."""

    def __init__(self, speculator: Speculator, prompt: Tokens, decoding: Decoding) -> None:
        model = speculator.model
        self.costs, self.model, self.prompt = speculator.costs, model, prompt
        self.limit = decoding.max_new_tokens
        self.selector = TokenSelector(model, decoding)
        self.prefix = [] if model.encoder_decoder else prompt
        self.new: Tokens = []
        self.logprobs: list[float] = []
        self.lookup = NgramDrafter(prompt) if speculator.ngram else None
        self.draft = speculator.draft and ModelDrafter(
            speculator.draft, prompt, self.limit, self.selector
        )
        self.elapsed_s = self.costs.verify_s[0]  # by the cost table, so that runs repeat exactly
        self.retry_at, self.retry_gap = FIRST_RETRY, FIRST_RETRY

    def append_token(self, logits: np.ndarray) -> int:
        """Add the target's next token to the output, and return it."""
        token = int(self.selector.compute_ranking(logits, self.prefix + self.new).argmax())
        self.new.append(token)
        if (decoding := self.selector.decoding).logprobs:
            self.logprobs += compute_logprobs(logits[None], [token], decoding, self.model.eos_ids)
        if self.lookup:
            self.lookup.observe_token(token)
        return token

    def propose_tokens(self) -> tuple[list[DraftToken], int]:
        """Proposals, and how many of them the target should verify."""
        token_s = min(self.costs.verify_s[0], self.elapsed_s / len(self.new))
        capacity = min(len(self.costs.verify_s) - 1, self.limit - len(self.new) - 1)
        proposals: list[DraftToken] = []
        new, prefix_probability = list(self.new), 1.0
        while len(proposals) < capacity and new[-1] not in self.model.eos_ids:
            proposal = self._propose_next_token(new, len(proposals), prefix_probability, token_s)
            if proposal is None or proposal.token >= self.model.vocab_size:
                break
            proposals.append(proposal)
            new.append(proposal.token)
            prefix_probability *= proposal.probability
        verify_count = self.costs.count_tokens_to_verify(
            [proposal.probability for proposal in proposals], token_s
        )
        self.elapsed_s += self.costs.verify_s[verify_count]
        return proposals, verify_count

    def _propose_next_token(
        self, new: Tokens, draft_count: int, prefix_probability: float, token_s: float
    ) -> DraftToken | None:
        lookup_token = self.lookup.propose_token(new[len(self.new) :]) if self.lookup else None
        if not self.draft:
            return lookup_token
        probability = self.draft.probability
        if lookup_token and lookup_token.probability >= probability:
            return lookup_token
        if self.costs.should_draft_more(
            draft_count, prefix_probability, probability, self.costs.draft_s, token_s
        ):
            self.retry_at = len(self.new) + self.retry_gap
        elif draft_count or len(self.new) < self.retry_at:
            return lookup_token
        else:
            self.retry_gap *= RETRY_GROWTH
            self.retry_at = len(self.new) + self.retry_gap
        self.elapsed_s += self.costs.draft_s
        return self.draft.propose_token(self.prefix + new, new)

    def verify_tokens(
        self, proposals: list[DraftToken], verify_count: int, logits: np.ndarray
    ) -> int:
        """Take the target's tokens for as long as they were proposed. Returns how many were."""
        for index, row in enumerate(logits):
            token = self.append_token(row)
            if index < len(proposals):
                proposals[index].record_outcome(proposals[index].token == token)
            if index == verify_count or proposals[index].token != token:
                return index
            if token in self.model.eos_ids:
                return index + 1
        raise AssertionError("the target returned too few logits")
