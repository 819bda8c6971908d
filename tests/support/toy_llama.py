"""Llama in numpy as a plug-in with only `load` and `generate`, and flawed forms of it."""

import json

import numpy as np
from safetensors.numpy import load_file


def apply_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def apply_rotation(x):  # [heads, positions, head size]
    size = x.shape[-1]
    angles = np.arange(x.shape[1])[:, None] / 10_000 ** (np.arange(0, size, 2) / size)
    a, b = np.split(x, 2, -1)
    cos, sin = np.cos(angles, dtype=x.dtype), np.sin(angles, dtype=x.dtype)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Llama:
    def load(self, path, setup):
        self.config = json.loads((path / "config.json").read_bytes())
        self.weights, self.eos = load_file(path / "model.safetensors"), setup.model.eos_ids

    def generate(self, prompts, decoding, mark):
        return [self._generate_one(prompt, decoding.max_new_tokens) for prompt in prompts]

    def _generate_one(self, prompt, limit):
        new = []
        while len(new) < limit and not (new and new[-1] in self.eos):
            new.append(int(self._compute_logits(prompt + new).argmax()))
        return new

    def _compute_logits(self, tokens):
        x = self.weights["model.embed_tokens.weight"][tokens]
        for layer in range(self.config["num_hidden_layers"]):
            x = self._run_block(x, layer)
        return self.weights["lm_head.weight"] @ apply_norm(x[-1], self.weights["model.norm.weight"])

    def _run_block(self, x, layer):
        def get_weight(name):
            return self.weights[f"model.layers.{layer}.{name}.weight"].T

        heads, h = self.config["num_attention_heads"], apply_norm(x, get_weight("input_layernorm"))
        size = x.shape[1] // heads
        q, k, v = (
            (h @ get_weight(f"self_attn.{name}_proj")).reshape(len(x), -1, size).swapaxes(0, 1)
            for name in "qkv"
        )
        k, v = (one.repeat(heads // len(one), 0) for one in (k, v))
        scores = apply_rotation(q) @ apply_rotation(k).swapaxes(1, 2) / size**0.5
        scores = np.where(np.tri(len(x), dtype=bool), scores, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        x = x + mixed.swapaxes(0, 1).reshape(x.shape) @ get_weight("self_attn.o_proj")
        h = apply_norm(x, get_weight("post_attention_layernorm"))
        gate = h @ get_weight("mlp.gate_proj")
        return x + (gate / (1 + np.exp(-gate)) * (h @ get_weight("mlp.up_proj"))) @ get_weight(
            "mlp.down_proj"
        )


class AttendsToPadding(Llama):
    """Right for one prompt, and wrong for the shorter prompts of a batch."""

    def generate(self, prompts, decoding, mark):
        width = max(map(len, prompts))
        return super().generate([[0] * (width - len(p)) + p for p in prompts], decoding, mark)


class ShowsItsLogits(AttendsToPadding):
    """Its forced logits are right, and must not vouch for its batches."""

    features = frozenset({"batch", "logits"})

    def forced_logits(self, prompt, continuation):
        return (self._compute_logits(prompt + continuation[:n]) for n in range(len(continuation)))


class Forgetful(Llama):
    """Reads only the end of its prompt."""

    def generate(self, prompts, decoding, mark):
        return super().generate([prompt[-4:] for prompt in prompts], decoding, mark)
