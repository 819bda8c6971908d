"""The source model's scores for an engine's output, from one parallel pass on the model's device.

This runs in the reference's process, on the torch engine.
"""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from gensweep.core.errors import EngineFailure
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, ModelInfo
from gensweep.engines.torch.processors import create_penalties, create_warpers
from gensweep.engines.torch.session import TorchSession

CHUNK_POSITIONS = 256  # bounds the logits in memory, however long the output
MAX_PREFILL_BYTES = 512e6  # of KV caches kept, since every variant is judged on the same prompts
MAX_GAP = 1e4  # stands for a token that is impossible
# KL is taken over the source's likeliest tokens and one bucket for the rest.
TOP_TOKENS = 128
ADAPTER_MARGIN = 0.5  # logits by which the adapter must overrule the base model to count
# A sampled token's gap grows from 0 as the mass of tokens at most as likely falls below this.
PLAUSIBLE_TAIL_MASS = 1e-5


class SourceModel:
    """The unquantized model. An adapter stays unmerged, so that a faulty merge shows."""

    def __init__(self, model: Any, info: ModelInfo, adapter: Path | None) -> None:
        self.model, self.info, self.peft_model = model, info, None
        self.prefills: dict[tuple[int, ...], TorchSession] = {}
        self.prefill_bytes = 0
        if adapter:
            from peft import PeftModel

            self.peft_model = PeftModel.from_pretrained(model, str(adapter)).eval()  # in place

    @torch.no_grad()
    def judge(
        self, prompt: Tokens, output: Tokens, decoding: Decoding, distribution_count: int
    ) -> dict[str, Any]:
        """Metrics by position of `output`, and the first `distribution_count` distributions."""
        base_tokens = None
        if self.peft_model and decoding.is_greedy:
            with self.peft_model.disable_adapter():
                chunks = self._compute_scores(self._prefill(prompt), prompt, output, decoding)
                base_tokens = torch.cat([scores.argmax(-1) for _, _, scores in chunks])
        parts: dict[str, list[Any]] = {}
        session = self._reuse_prefill(prompt)
        for start, logits, scores in self._compute_scores(session, prompt, output, decoding):
            tokens = torch.tensor(output[start : start + len(scores)], device=scores.device)
            metrics = _reduce_scores(scores, tokens, decoding)
            if base_tokens is not None:
                base = _gather(scores, base_tokens[start : start + len(scores)])
                metrics["is_adapted"] = scores.amax(-1) - base > ADAPTER_MARGIN
            head = logits[: max(0, distribution_count - start)].softmax(-1)
            metrics["probabilities"], metrics["ids"] = head.topk(min(TOP_TOKENS, head.shape[1]))
            for name, values in metrics.items():
                parts.setdefault(name, []).extend(values.tolist())
        return parts

    def _prefill(self, prompt: Tokens) -> TorchSession:
        return TorchSession(self.model, prompt, self.info, verifies=True)

    def _reuse_prefill(self, prompt: Tokens) -> TorchSession:
        """The first prompts are kept. Evicting would keep none, since they recur in one order."""
        if not (session := self.prefills.get(tuple(prompt))):
            session = self._prefill(prompt)
            layers = getattr(session.cache, "layers", ())
            tensors = [t for one in layers for t in vars(one).values() if torch.is_tensor(t)]
            byte_count = sum(t.untyped_storage().nbytes() for t in [*tensors, session.rows])
            if (
                self.info.encoder_decoder
                or not tensors
                or self.prefill_bytes + byte_count > MAX_PREFILL_BYTES
            ):
                return session
            self.prefills[tuple(prompt)] = session
            self.prefill_bytes += byte_count
        return copy.deepcopy(session, {id(self.model): self.model})

    def _compute_scores(
        self, session: TorchSession, prompt: Tokens, output: Tokens, decoding: Decoding
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each chunk's start, its logits, and those after the penalty and the EOS mask."""
        valid_ids = [token if 0 <= token < self.info.vocab_size else 0 for token in output]
        start_id = self.info.decoder_start_id
        prefix = [start_id or 0] if self.info.encoder_decoder else prompt
        for start in [0, *range(1, len(output), CHUNK_POSITIONS)]:
            if start:
                session.append(valid_ids[:-1][start - 1 : start - 1 + CHUNK_POSITIONS])
            logits = session.rows[-len(session.tokens) if start else -1 :].float()
            if logits.isnan().any():
                raise EngineFailure("the source model gave NaN logits")
            scores = logits.clone()
            for penalize in create_penalties(decoding):
                history = torch.tensor([prefix + valid_ids], device=scores.device)
                for index in range(len(scores)):
                    seen = history[:, : len(prefix) + start + index]
                    scores[index] = penalize(seen, scores[index : index + 1])[0]
            if decoding.force_length:
                scores[:, list(self.info.eos_ids)] = -torch.inf
            yield start, logits, scores


def _gather(scores: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Each row's score for its token; -inf for an id outside the vocabulary."""
    is_valid = (tokens >= 0) & (tokens < scores.shape[1])
    return scores.gather(1, (tokens * is_valid)[:, None])[:, 0].where(is_valid, -torch.inf)


def _reduce_scores(
    scores: torch.Tensor, tokens: torch.Tensor, decoding: Decoding
) -> dict[str, torch.Tensor]:
    best, chosen = scores.amax(-1), _gather(scores, tokens)
    temperature = decoding.temperature or 1
    log_probabilities = chosen / temperature - (scores / temperature).logsumexp(-1)
    metrics = {
        "gaps": (best - chosen).clamp(max=MAX_GAP),
        "best_logits": best.abs(),
        "log_probabilities": log_probabilities.clamp(min=-MAX_GAP),
    }
    if not decoding.temperature or decoding.num_beams > 1:
        return metrics
    kept = scores
    for warper in create_warpers(decoding):
        kept = warper(None, kept)
    # A token just outside top_k or top_p is a near-tie, so it keeps a finite probability here.
    surprisals = kept.logsumexp(-1, keepdim=True) - scores / decoding.temperature
    probabilities, surprise = kept.softmax(-1), -_gather(-surprisals, tokens)
    finite = surprisals.where(probabilities > 0, 0)
    entropy = (probabilities * finite).sum(-1)
    tail_mass = (-surprisals).exp().where(surprisals >= surprise[:, None], 0).sum(-1)
    below_cutoff = scores.where(kept.isfinite(), torch.inf).amin(-1) - chosen
    implausibility = (PLAUSIBLE_TAIL_MASS / tail_mass).log()
    return metrics | {
        "gaps": torch.maximum(below_cutoff, implausibility).clamp(0, MAX_GAP),
        "surprise_excess": (surprise - entropy).clamp(max=MAX_GAP),
        "surprise_variance": (probabilities * (finite - entropy[:, None]) ** 2).sum(-1) + 1e-9,
    }
