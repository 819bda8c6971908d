"""Collecting evidence: which outputs are judged, and what is stored of each."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any

from gensweep.core.records import EMPTY_STOP, Evidence, JudgedOutput, Output, Prompt
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, ModelInfo
from gensweep.measure.batches import Batch, get_context_overflow, make_batches
from gensweep.specs.cells import Trial

MAX_OUTPUTS = 2000  # of one cell; beyond that, a seeded sample
MAX_TWIN_OUTPUTS = 256
MAX_REFERENCE_BEAMS = 64  # prompts on which the source model searches too
KL_POSITIONS = 128  # of each piece of evidence, unless `max_kl` needs them all
FIRST_SUPPLEMENT_POSITIONS = 256
SUPPLEMENT_GROWTH = 1.4
SUPPLEMENT_NEW_TOKENS = 64
FIRST_TAGGED_ID = 2**40

Ask = Callable[..., Any]  # a method's name and arguments -> a worker's reply


@dataclass
class Collector:
    """Judges the outputs of one model's variants. Identical outputs are judged once."""

    ask_source: Ask
    info: ModelInfo
    reference_precision: str
    measures_all_kl: bool
    _judged: dict[object, dict[str, Any]] = field(default_factory=dict)
    _reference_beams: dict[object, Tokens] = field(default_factory=dict)

    def judge_timed(
        self,
        ask_variant: Ask,
        trial: Trial,
        prompts: list[Prompt],
        outputs: list[Output],
    ) -> Evidence:
        """Judge a cell's timed outputs and, unless they are greedy, a greedy twin of them."""
        batches, decoding = make_batches(prompts, trial), trial.decoding
        limits = {
            row: limit for one in batches for row, limit in zip(one.rows, one.limits, strict=True)
        }
        # Tagged outputs are the timed ones, which those of the untimed pass must not outvote.
        outputs = [output for output in outputs if output.tagged_prompt] or outputs
        outputs = [output for output in outputs if output.finish_reason != EMPTY_STOP]
        outputs = _sample_items(outputs, MAX_OUTPUTS)
        timed = [
            (
                _get_sent_prompt(prompts, one, index),
                self._append_missing_eos(one, limits[one.prompt]),
            )
            for index, one in enumerate(outputs)
        ]
        evidence = Evidence(self.reference_precision, [])
        if decoding.is_greedy and timed and not trial.json_schema:
            greedy = timed
        else:
            twins = _sample_items(batches, math.ceil(MAX_TWIN_OUTPUTS / trial.batch_size))
            greedy = self._generate_greedy(ask_variant, twins, prompts)
            if decoding.num_beams > 1:
                evidence = replace(evidence, beams=self._judge_beams(timed, decoding))
            elif not trial.json_schema:  # a schema forces tokens that the source would not choose
                sampled = [self._judge(*pair, decoding) for pair in timed]
                evidence = replace(evidence, sampled=sampled)
        for (prompt, tokens), output in zip(timed, outputs, strict=True):
            if output.logprobs:  # `tokens` may end with an end-of-sequence id that has none
                source = self._request_figures(prompt, tokens, decoding, 0)["log_probabilities"]
                pairs = zip(source, output.logprobs, strict=False)
                evidence.log_ratios.extend(round(theirs - ours, 6) for theirs, ours in pairs)
        return replace(evidence, greedy=self._judge_greedy(greedy, decoding, ask_variant))

    def judge_supplement(
        self, ask_variant: Ask, trial: Trial, prompts: list[Prompt], number: int
    ) -> Evidence:
        """Have the variant write on the `number`th part of `prompts`, at the cell's batch size."""
        sizes = [
            math.ceil(FIRST_SUPPLEMENT_POSITIONS * SUPPLEMENT_GROWTH**n / SUPPLEMENT_NEW_TOKENS)
            for n in range(number)
        ]
        usable = [one for one in prompts if not get_context_overflow(self.info, len(one.tokens), 1)]
        prompts = usable[sum(sizes[:-1]) : sum(sizes)]
        if not prompts:
            return Evidence(self.reference_precision, [])
        new_tokens = next(
            count
            for count in range(SUPPLEMENT_NEW_TOKENS, 0, -1)
            if not get_context_overflow(self.info, max(len(one.tokens) for one in prompts), count)
        )
        decoding = replace(trial.decoding, max_new_tokens=new_tokens)
        trial = replace(trial, decoding=decoding, samples_per_prompt=1, max_total_tokens=None)
        outputs = self._generate_greedy(ask_variant, make_batches(prompts, trial), prompts)
        ask_logits = ask_variant if self.measures_all_kl else None
        return Evidence(self.reference_precision, self._judge_greedy(outputs, decoding, ask_logits))

    def _append_missing_eos(self, output: Output, limit: int) -> Tokens:
        """An output that stops short has, in effect, chosen end-of-sequence."""
        tokens = output.tokens[:limit]
        has_ended = output.finish_reason or len(tokens) >= limit or tokens[-1] in self.info.eos_ids
        return tokens if has_ended else [*tokens, (*self.info.eos_ids, -1)[0]]

    def _generate_greedy(
        self, ask_variant: Ask, batches: list[Batch], prompts: list[Prompt]
    ) -> list[tuple[Prompt, Tokens]]:
        outputs = []
        for batch in batches:
            decoding = batch.decoding.to_greedy()
            reply = ask_variant("generate", prompts=batch.prompts, decoding=decoding)
            reasons = reply.get("finish_reasons") or [None] * len(batch.rows)
            for row, tokens, reason, limit in zip(
                batch.rows, reply["outputs"], reasons, batch.limits, strict=True
            ):
                outputs.append(
                    (prompts[row], self._append_missing_eos(Output(row, tokens, reason), limit))
                )
        return outputs

    def _judge_greedy(
        self, outputs: list[tuple[Prompt, Tokens]], decoding: Decoding, ask_logits: Ask | None
    ) -> list[JudgedOutput]:
        kl_budget = 0 if not ask_logits else math.inf if self.measures_all_kl else KL_POSITIONS
        judged = []
        for prompt, tokens in _remove_duplicates(outputs):
            count = int(min(kl_budget, len(tokens)))
            kl_budget -= count
            output = self._judge(prompt, tokens, decoding.to_greedy(), count)
            figures = self._request_figures(prompt, tokens, decoding.to_greedy(), count)
            if ask_logits and count and all(0 <= t < self.info.vocab_size for t in tokens):
                top = {name: figures[name][:count] for name in ("ids", "probabilities")}
                kl_sum = ask_logits(
                    "compute_kl_sum", prompt=prompt.tokens, output=tokens[:count], **top
                )
                if kl_sum is not None:
                    output = replace(output, kl_sum=kl_sum, kl_positions=count)
            judged.append(output)
        return judged

    def _judge_beams(
        self, outputs: list[tuple[Prompt, Tokens]], decoding: Decoding
    ) -> list[JudgedOutput]:
        prompts = list({tuple(prompt.tokens): prompt for prompt, _ in outputs}.values())
        searched = [] if decoding.temperature else _sample_items(prompts, MAX_REFERENCE_BEAMS)
        judged = []
        for prompt, tokens in _remove_duplicates(outputs):
            output = self._judge(prompt, tokens, decoding)
            if prompt in searched:
                limit = (
                    len(tokens) if tokens[-1] not in self.info.eos_ids else decoding.max_new_tokens
                )
                reference = self._search_beams(prompt, replace(decoding, max_new_tokens=limit))
                ours, theirs = (
                    fmean(self._request_figures(prompt, one, decoding, 0)["log_probabilities"])
                    for one in (tokens, reference)
                )
                output = replace(output, likelihood_deficit=theirs - ours)
            judged.append(output)
        return judged

    def _search_beams(self, prompt: Prompt, decoding: Decoding) -> Tokens:
        key = tuple(prompt.tokens), decoding
        if key not in self._reference_beams:
            reply = self.ask_source("generate", prompts=[prompt.tokens], decoding=decoding)
            self._reference_beams[key] = reply["outputs"][0]
        return self._reference_beams[key]

    def _request_figures(
        self, prompt: Prompt, tokens: Tokens, decoding: Decoding, distribution_count: int
    ) -> dict[str, Any]:
        rules = replace(decoding, max_new_tokens=1, seed=0, logprobs=False)
        key = tuple(prompt.tokens), tuple(tokens), rules
        if key not in self._judged or len(self._judged[key]["ids"]) < distribution_count:
            arguments = {"prompt": prompt.tokens, "output": tokens, "decoding": rules}
            reply = self.ask_source("judge", **arguments, distribution_count=distribution_count)
            # The oldest is dropped, or the distributions of thousands of cells would fill memory.
            if len(self._judged) >= MAX_OUTPUTS:
                del self._judged[next(iter(self._judged))]
            self._judged[key] = reply
        return self._judged[key]

    def _judge(
        self, prompt: Prompt, tokens: Tokens, decoding: Decoding, distribution_count: int = 0
    ) -> JudgedOutput:
        figures = self._request_figures(prompt, tokens, decoding, distribution_count)
        is_adapted = figures.get("is_adapted")
        return JudgedOutput(
            record=prompt.record,
            tokens=tokens,
            gaps=[round(gap, 5) for gap in figures["gaps"]],
            logit_scale=median(figures["best_logits"]),
            adapter_positions=is_adapted and [i for i, one in enumerate(is_adapted) if one],
            surprise_excess=sum(figures.get("surprise_excess", ())),
            surprise_variance=sum(figures.get("surprise_variance", ())),
        )


def _get_sent_prompt(prompts: list[Prompt], output: Output, index: int) -> Prompt:
    """A tagged prompt is a prompt of its own, with an id that no record has."""
    prompt = prompts[output.prompt]
    if output.tagged_prompt is None:
        return prompt
    return replace(prompt, record=FIRST_TAGGED_ID + index, tokens=output.tagged_prompt)


def _remove_duplicates(outputs: list[tuple[Prompt, Tokens]]) -> list[tuple[Prompt, Tokens]]:
    distinct = {(*prompt.tokens, -1, *tokens): (prompt, tokens) for prompt, tokens in outputs}
    return list(distinct.values())


def _sample_items[T](items: list[T], limit: int) -> list[T]:
    indices = random.Random(0).sample(range(len(items)), min(limit, len(items)))
    return [items[index] for index in sorted(indices)]
