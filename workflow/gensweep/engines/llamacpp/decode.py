"""The decode loop and the session, over one llama.cpp context."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import llama_cpp
import numpy as np

from gensweep.engines.llamacpp.runtime import STEP_TOKENS, Context, Entry
from gensweep.engines.logprobs import compute_logprobs

if TYPE_CHECKING:
    from gensweep.core.tokens import Tokens
    from gensweep.engines.base import Decoding, Logits, Mark


class Row:
    """One sequence of a batch, with its own sampler."""

    def __init__(self, index: int, prompt: Tokens, decoding: Decoding, vocab_size: int) -> None:
        self.index, self.prompt, self.decoding = index, prompt, decoding
        self.new: Tokens = []
        self.logprobs: list[float] = []
        self.sampler = None
        if decoding.temperature > 0 or decoding.repetition_penalty != 1:
            self.sampler = _create_sampler(index, prompt, decoding, vocab_size)
            weakref.finalize(self, llama_cpp.llama_sampler_free, self.sampler)

    def list_pending_entries(self, sequence: int) -> list[Entry]:
        """What the model has yet to see: the prompt, or later the newest token."""
        last = len(self.prompt) + len(self.new) - 1
        if self.new:
            return [Entry(self.new[-1], last, sequence, True)]
        return [Entry(token, i, sequence, i == last) for i, token in enumerate(self.prompt)]

    def choose_token(self, context: Context, entry: int, banned: list[int]) -> None:
        logits = context.logits(entry)[0]
        logits[banned] = -np.inf  # in llama.cpp's own buffer, so its sampler sees this too
        if self.sampler:
            self.new.append(llama_cpp.llama_sampler_sample(self.sampler, context.pointer, entry))
        else:
            self.new.append(int(logits.argmax()))
        if self.decoding.logprobs:
            self.logprobs += compute_logprobs(logits[None], self.new[-1:], self.decoding, ())


def _create_sampler(row: int, prompt: Tokens, decoding: Decoding, vocab_size: int) -> int:
    """llama.cpp's samplers in transformers' order. Its own default applies temperature last."""
    chain: int = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    window, penalty = len(prompt) + decoding.max_new_tokens, decoding.repetition_penalty
    stages = [llama_cpp.llama_sampler_init_penalties(vocab_size, window, penalty, 0, 0)]
    if decoding.temperature > 0:
        seed = np.random.default_rng([decoding.seed % 2**64, row]).integers(2**31)
        stages += [
            llama_cpp.llama_sampler_init_temp(decoding.temperature),
            llama_cpp.llama_sampler_init_top_k(decoding.top_k),
            llama_cpp.llama_sampler_init_top_p(decoding.top_p, 1),
            llama_cpp.llama_sampler_init_dist(int(seed)),
        ]
    else:
        stages.append(llama_cpp.llama_sampler_init_greedy())
    for stage in stages:
        llama_cpp.llama_sampler_chain_add(chain, stage)
    if penalty != 1:
        for token in prompt:
            llama_cpp.llama_sampler_accept(chain, token)
    return chain


def generate(
    context: Context, prompts: list[Tokens], decoding: Decoding, eos_ids: list[int], mark: Mark
) -> tuple[list[Tokens], list[list[float]]]:
    """Each row's new tokens and, with `decoding.logprobs`, their log-probabilities."""
    prompts = [context.get_decoder_prompt(prompt) for prompt in prompts]
    rows = [Row(i, prompt, decoding, context.model.vocab_size) for i, prompt in enumerate(prompts)]
    running = list(rows)  # a row's index here is its sequence in the KV cache
    banned = eos_ids if decoding.force_length else []
    for step in range(decoding.max_new_tokens):
        if step:
            _drop_finished(context, running, eos_ids)
        if not running:
            break
        pending = [
            entry
            for sequence, row in enumerate(running)
            for entry in row.list_pending_entries(sequence)
        ]
        for start in range(0, len(pending), STEP_TOKENS):
            entries = pending[start : start + STEP_TOKENS]
            context.decode(entries)
            for i, entry in enumerate(entries):
                if entry.needs_logits:
                    running[entry.sequence].choose_token(context, i, banned)
                    mark(running[entry.sequence].index)
    return [row.new for row in rows], [row.logprobs for row in rows]


def _drop_finished(context: Context, running: list[Row], eos_ids: list[int]) -> None:
    """Fill each gap with the last row: llama.cpp batches only consecutive sequences together."""
    for sequence in reversed(range(len(running))):
        if running[sequence].new[-1] in eos_ids:
            last = running.pop()
            if sequence < len(running):
                context.move_sequence(len(running), to=sequence)
                running[sequence] = last


class LlamaCppSession:
    """One sequence. The engine's next session or `generate` takes its context away."""

    def __init__(self, context: Context, prompt: Tokens, checks_drafts: bool) -> None:
        self.context, self.length = context, 0
        self._checks_drafts = checks_drafts
        prompt = context.get_decoder_prompt(prompt)
        for start in range(0, len(prompt), STEP_TOKENS):
            self._run_step(prompt[start : start + STEP_TOKENS], every_logit=False)

    def _run_step(self, tokens: Tokens, every_logit: bool) -> None:
        last = len(tokens) - 1
        self.context.decode(
            [Entry(t, self.length + i, 0, every_logit or i == last) for i, t in enumerate(tokens)]
        )
        self.length += len(tokens)
        self._step_tokens = len(tokens)

    def append(self, tokens: Tokens) -> None:
        self._run_step(tokens, self._checks_drafts)

    def logits(self, count: int = 1) -> Logits:
        return self.context.logits(self._step_tokens - count, count)

    def rewind(self, count: int) -> None:
        self.length -= count
        self.context.remove_tokens(0, start=self.length)
