"""Planted faults and sound variants of a tiny model, judged by the real collector and gate."""

import random
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import fakes
from gensweep.config.sweep import Quality
from gensweep.core.model_files import read_configs
from gensweep.core.records import Output, Prompt
from gensweep.engines.base import Decoding, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.engines.torch.engine import Torch
from gensweep.measure.batches import make_batches
from gensweep.quality.collector import Collector
from gensweep.quality.gate import assess_cell
from gensweep.worker.service import Service
from gensweep.worker.speculation.token_selection import TokenSelector

PROMPT_COUNT, BATCH_SIZE, NEW_TOKENS = 16, 8, 40
GREEDY = Decoding(NEW_TOKENS)
SAMPLED = Decoding(NEW_TOKENS, temperature=1.0)
NUCLEUS = Decoding(NEW_TOKENS, temperature=0.8, top_p=0.7)
BEAMS = Decoding(12, num_beams=4)


@dataclass(frozen=True)
class Step:
    """Where a variant is, when it chooses a token."""

    row: int
    prompt: list
    output: list
    rng: np.random.Generator


@dataclass(frozen=True)
class Mutation:
    """How a variant departs from the source model. Each hook is optional."""

    decoding: Decoding = GREEDY
    logits: object = None  # (logits, Step) -> logits
    prompts: object = None  # a batch's prompts -> what the model reads
    outputs: object = None  # a batch's outputs -> what is returned
    rules: object = None  # the decoding that is asked for -> the one that is used
    adapter_share: float | None = None  # of the adapter's effect that is kept


def add_noise(deviation, applies=lambda step: True):
    def change(logits, step):
        return logits + step.rng.normal(0, deviation, len(logits)) if applies(step) else logits

    return change


def scramble_logits(applies):
    return lambda logits, step: np.roll(logits, 40) if applies(step) else logits


def force_token(get_token):
    def change(logits, step):
        token = get_token(logits, step)
        return logits if token is None else np.where(np.arange(len(logits)) == token, 99.0, logits)

    return change


def build_faults(eos_id):
    """By kind, then by strength from the weakest."""

    def list_variations(strengths, create):
        return {strength: create(strength) for strength in strengths}

    def pick_first(rank):
        return force_token(lambda logits, s: None if s.output else np.argsort(-logits)[rank])

    def repeat_tokens(period, start):
        return force_token(lambda _, s: s.output[-period] if len(s.output) >= start else None)

    def end_at(length):
        return force_token(lambda _, s: eos_id if len(s.output) == length else None)

    def garble_outputs(condition):
        return lambda n: Mutation(logits=scramble_logits(lambda step: condition(n, step)))

    def use_rule(name, decoding=GREEDY):
        def change(asked, value):  # a sampled cell's greedy twin stays right
            return (
                replace(asked, **{name: value}) if asked.is_greedy == decoding.is_greedy else asked
            )

        return lambda value: Mutation(decoding, rules=lambda asked: change(asked, value))

    def pad_visibly(rows):
        return [[0] * (max(map(len, rows)) - len(row)) + row for row in rows]

    return {
        "garbage in 1 row of N": list_variations(
            (8, 2), garble_outputs(lambda n, s: s.row % n == n - 1)
        ),
        "noise of N logits in 1 row of 8": list_variations(
            (1.5, 3), lambda x: Mutation(logits=add_noise(x, lambda s: s.row == 7))
        ),
        "garbage past output position N": list_variations(
            (38, 20), garble_outputs(lambda n, s: len(s.output) >= n)
        ),
        "a wrong token at 1 position in N": list_variations(
            (40, 10), garble_outputs(lambda n, s: len(s.output) % n == n - 1)
        ),
        "garbage on 1 prompt in N": list_variations(
            (16, 5), garble_outputs(lambda n, s: s.prompt[0] % n == 0)
        ),
        "garbage past a context of N": list_variations(
            (60, 40), garble_outputs(lambda n, s: len(s.prompt + s.output) > n)
        ),
        "first token of rank N": list_variations(
            (2, 10), lambda n: Mutation(logits=pick_first(n - 1))
        ),
        "one token repeated from position N": list_variations(
            (36, 2), lambda n: Mutation(logits=repeat_tokens(1, n))
        ),
        "a loop of N tokens": list_variations(
            (16, 4), lambda n: Mutation(logits=repeat_tokens(n, n))
        ),
        "end-of-sequence at position N": list_variations(
            (30, 3), lambda n: Mutation(logits=end_at(n))
        ),
        "the last N tokens dropped": list_variations(
            (1, 20), lambda n: Mutation(outputs=lambda rows: [row[:-n] or row for row in rows])
        ),
        "N rows swapped": list_variations(
            (2, 8), lambda n: Mutation(outputs=lambda rows: rows[:n][::-1] + rows[n:])
        ),
        "the first N prompt tokens lost": list_variations(
            (1, 4), lambda n: Mutation(prompts=lambda rows: [row[n:] for row in rows])
        ),
        "padding attended to": {"all": Mutation(prompts=pad_visibly)},
        "a hidden repetition penalty of N": list_variations(
            (1.5, 3), use_rule("repetition_penalty")
        ),
        "temperature N in place of greedy": list_variations((0.5, 1), use_rule("temperature")),
        "noise of N logits everywhere": list_variations(
            (0.5, 2), lambda x: Mutation(logits=add_noise(x))
        ),
        "temperature N in place of 1": list_variations(
            (0.7, 1.4, 0), use_rule("temperature", SAMPLED)
        ),
        "a hidden top_k of N": list_variations((5, 2), use_rule("top_k", SAMPLED)),
        "top_p N in place of 0.7": list_variations((0.95, 1), use_rule("top_p", NUCLEUS)),
        "N beams in place of 4": list_variations((1,), use_rule("num_beams", BEAMS)),
        "a share N of the adapter kept": list_variations(
            (0.5, 0), lambda x: Mutation(adapter_share=x)
        ),
    }


SOUND = {
    "exact": Mutation(),
    "noise of 0.02": Mutation(logits=add_noise(0.02)),
    "noise of 0.04, like int8": Mutation(logits=add_noise(0.04)),
    "a repetition penalty": Mutation(replace(GREEDY, repetition_penalty=1.3), add_noise(0.02)),
    "a forced length": Mutation(replace(GREEDY, force_length=True), add_noise(0.02)),
    "sampling": Mutation(SAMPLED, add_noise(0.02)),
    "nucleus sampling": Mutation(NUCLEUS, add_noise(0.02)),
    "beams": Mutation(BEAMS),
    "a merged adapter": Mutation(adapter_share=1),
}


class Laboratory:
    """A source model with and without an adapter, and the means to judge a mutation of it."""

    def __init__(self, model_directory, adapter_directory):
        from peft import LoraConfig, get_peft_model

        self.directory, self.adapter = model_directory, adapter_directory
        self.info = parse_model_info(*read_configs(model_directory))
        torch.manual_seed(0)
        config = LoraConfig(r=2, lora_alpha=2, target_modules=["v_proj"], init_lora_weights=False)
        get_peft_model(self._load_model(), config).save_pretrained(adapter_directory)
        self.sources = {False: self._load_source(), True: self._load_source()}
        self.sources[True].attach_adapter(adapter_directory)

    def _load_model(self):
        return AutoModelForCausalLM.from_pretrained(self.directory)

    def _load_source(self):
        service, setup = Service(), asdict(Setup(self.info, "fp32", role="target"))
        service.load({"engine": "torch", "path": self.directory, "setup": setup}, None, None, [])
        return service

    def _load_variant(self, adapter_share):
        from peft import PeftModel

        engine = Torch()
        engine.load(Path(self.directory), Setup(self.info, "fp32"))
        if adapter_share:
            adapted = PeftModel.from_pretrained(engine.model, self.adapter)
            for name, weight in adapted.named_parameters():
                weight.data *= adapter_share if "lora_B" in name else 1
            adapted.merge_and_unload()
        return engine

    def _generate(self, engine, mutation, prompts, decoding, rng):
        decoding = mutation.rules(decoding) if mutation.rules else decoding
        read = mutation.prompts(prompts) if mutation.prompts else prompts
        if mutation.logits:
            rows = self._generate_stepwise(engine, mutation, read, decoding, rng)
        else:
            rows = engine.generate(read, decoding, lambda **_: None)
        ends = [next((i for i, t in enumerate(r) if t in self.info.eos_ids), len(r)) for r in rows]
        rows = [row[: end + 1] for row, end in zip(rows, ends, strict=True)]
        return mutation.outputs(rows) if mutation.outputs else rows

    def _generate_stepwise(self, engine, mutation, prompts, decoding, rng):
        def choose(history, scores):
            for row, prompt in enumerate(prompts):
                output = history[row, width:].tolist()
                logits = mutation.logits(scores[row].numpy(), Step(row, prompt, output, rng))
                rules = replace(decoding, seed=decoding.seed * len(prompts) + row)
                ranking = TokenSelector(self.info, rules).compute_ranking(
                    np.array(logits), prompt + output
                )
                scores[row] = torch.tensor(ranking)
            return scores

        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        sequences = engine.model.generate(
            ids,
            attention_mask=ids > 0,
            max_new_tokens=decoding.max_new_tokens,
            logits_processor=[choose],
        )
        return sequences[:, width:].tolist()

    def judge(self, mutation, seed=0, gate=None):
        """The gate's assessment of a cell of `mutation`, on this seed's prompts."""
        texts, rng = random.Random(seed), np.random.default_rng(seed)
        prompts = [
            Prompt(n, [16 + n, *(texts.randrange(3, 512) for _ in range(texts.randint(6, 28)))], "")
            for n in range(PROMPT_COUNT + 80)
        ]
        timed, further = prompts[:PROMPT_COUNT], prompts[PROMPT_COUNT:]
        engine = self._load_variant(mutation.adapter_share)
        source = self.sources[mutation.adapter_share is not None]
        trial = fakes.make_trial(
            decoding=replace(mutation.decoding, seed=seed), batch_size=BATCH_SIZE
        )

        def ask_variant(method, **arguments):
            if method == "generate":
                return {"outputs": self._generate(engine, mutation, rng=rng, **arguments)}
            return None  # it gives no logits

        def ask_source(method, decoding, **arguments):
            return getattr(source, method)(decoding=asdict(decoding), **arguments)

        def read_evidence(number):
            if number:
                return collector.judge_supplement(ask_variant, trial, further, number)
            outputs = []
            for batch in make_batches(timed, trial):
                rows = self._generate(engine, mutation, batch.prompts, batch.decoding, rng)
                outputs += map(Output, batch.rows, rows)
            return collector.judge_timed(ask_variant, trial, timed, outputs)

        collector = Collector(ask_source, self.info, "fp32", measures_all_kl=False)
        return assess_cell(read_evidence, gate or Quality(), "int8", is_source=False)
