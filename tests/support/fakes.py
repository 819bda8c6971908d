"""Records and engines made of arithmetic, for tests of gensweep's own logic."""

from pathlib import Path

import numpy as np

from gensweep.core.machine import Machine
from gensweep.core.records import Call, Sequence, Timing
from gensweep.engines.base import Decoding, Engine, ModelInfo, Setup
from gensweep.specs.cells import Trial
from gensweep.specs.targets import Artifact, Environment, Runner

EOS = 2
MODEL = ModelInfo("llama", "LlamaForCausalLM", False, 12, 256, (EOS,), EOS, None)
RUNNER = Runner(
    Artifact(Path("a-0"), "torch", Environment(), Setup(MODEL, "fp32"), Path(), False, Path())
)
MACHINE = Machine("cpu", 2, (), None)


def make_call(batch=0, seconds=1.0, tokens=10, times=None, **fields):
    return Call(batch, 0.0, seconds, [Sequence(batch, 5, tokens, times)], **fields)


def make_timing(calls, machine=MACHINE):
    return Timing("2027-01-01", machine, None, None, 2, {}, 1.0, None, None, calls, [], False)


def make_trial(name="t", decoding=None, batch_size=1, samples_per_prompt=1, max_total_tokens=None):
    sizes = batch_size, samples_per_prompt, max_total_tokens
    return Trial(Path(name, "1"), Path(), None, decoding or Decoding(8), *sizes)


class Markov(Engine):
    """A model whose logits are a fixed table of the last two tokens."""

    features = frozenset({"logits", "session"})

    def __init__(self, seed, noise=0.0, scale=2.0, vocabulary=MODEL.vocab_size):
        shape = (vocabulary,) * 3
        table = scale * np.random.default_rng(seed).normal(size=shape)
        self.table = (table + noise * np.random.default_rng(99).normal(size=shape)).astype("f4")
        self.table[:, :, EOS] -= 3
        self.steps = 0

    def session(self, prompt, max_new_tokens):
        return MarkovSession(self, prompt, len(prompt) + max_new_tokens)

    def generate(self, prompts, decoding, mark):
        outputs = []
        for prompt in prompts:
            tokens = list(prompt)
            while len(tokens) - len(prompt) < decoding.max_new_tokens:
                logits = self.table[tokens[-2], tokens[-1]].copy()
                if decoding.force_length:
                    logits[EOS] = -np.inf
                tokens.append(int(logits.argmax()))
                if tokens[-1] == EOS:
                    break
            outputs.append(tokens[len(prompt) :])
        return outputs


class MarkovSession:
    def __init__(self, engine, prompt, room):
        self.engine, self.tokens, self.room = engine, list(prompt), room

    def append(self, tokens):
        assert tokens
        self.tokens += tokens
        self.engine.steps += 1
        assert len(self.tokens) <= self.room

    def logits(self, count=1):
        size, tokens = len(self.engine.table), self.tokens
        ends = range(len(tokens) - count, len(tokens))
        return np.array([self.engine.table[tokens[i - 1] % size, tokens[i] % size] for i in ends])

    def rewind(self, count):
        del self.tokens[len(self.tokens) - count :]
