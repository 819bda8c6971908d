"""A Llama written by hand, as a gensweep engine: `engine: my_engine.py:MyEngine`.

An engine needs two methods, `load` and `generate`, and nothing from gensweep. It gets token ids
and returns token ids; the tokenizer, the clock and the checks on its output are gensweep's.
"""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class MyEngine:
    # Optional declarations. A cell that asks for anything else is reported as unsupported.
    precisions = {name: f"{name} weights and arithmetic" for name in DTYPES}  # noqa: RUF012
    features = frozenset({"batch", "token_times"})
    packages = ("torch", "safetensors")  # a new version of these means a new measurement

    def load(self, path, setup):
        """`path` is the model's directory, or the variant's `artifact:`."""
        torch.set_num_threads(setup.threads)
        self.device = setup.device
        self.eos_ids = torch.tensor(setup.model.eos_ids, dtype=torch.long, device=self.device)
        self.model = Llama.from_directory(Path(path)).to(self.device, DTYPES[setup.precision])

    @torch.inference_mode()
    def generate(self, prompts, decoding, mark):
        """Greedy decoding. gensweep drops whatever follows a row's end-of-sequence token."""
        width = max(map(len, prompts))
        length = width + decoding.max_new_tokens
        padded = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
        tokens = torch.tensor(padded, device=self.device)
        padding = torch.tensor([width - len(prompt) for prompt in prompts], device=self.device)
        cache = self.model.empty_cache(len(prompts), length)

        steps, start = [], 0
        finished = torch.zeros(len(prompts), dtype=torch.bool, device=self.device)
        while len(steps) < decoding.max_new_tokens and not finished.all():
            logits = self.model(tokens, start, padding, cache)
            if decoding.force_length:
                logits[:, self.eos_ids] = -torch.inf
            start += tokens.shape[1]
            tokens = logits.argmax(dim=-1, keepdim=True)
            finished |= torch.isin(tokens[:, 0], self.eos_ids)
            steps.append(tokens[:, 0].tolist())  # waits for the device, so the mark is not early
            mark()  # every row has one more token
        return [list(row) for row in zip(*steps, strict=True)]


class Llama(nn.Module):
    """Its modules have the checkpoint's names, so the weights load as they are."""

    def __init__(self, config):
        super().__init__()
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        scaling = rope.get("rope_type") or rope.get("type") or "default"
        if config["model_type"] != "llama" or scaling != "default":
            raise ValueError("MyEngine runs only Llama models without RoPE scaling.")
        width, vocabulary = config["hidden_size"], config["vocab_size"]
        self.theta = rope.get("rope_theta") or config.get("rope_theta", 10_000)
        self.head_dim = config.get("head_dim") or width // config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads") or config["num_attention_heads"]
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(vocabulary, width))
        self.layers = nn.ModuleList(
            Block(config, self.kv_heads, self.head_dim) for _ in range(config["num_hidden_layers"])
        )
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    @classmethod
    def from_directory(cls, directory):
        config = json.loads((directory / "config.json").read_bytes())
        with torch.device("meta"):  # shapes only: the checkpoint brings the memory
            model = cls(config)
        weights = {
            name.removeprefix("model."): weight
            for shard in directory.glob("*.safetensors")
            for name, weight in load_file(shard).items()
        }
        tied = config.get("tie_word_embeddings")
        if tied:
            weights["lm_head.weight"] = weights["embed_tokens.weight"]
        model.load_state_dict(weights, strict=True, assign=True)
        if tied:
            model.lm_head.weight = model.embed_tokens.weight
        return model

    def empty_cache(self, batch, length):
        """[layer, keys or values, batch, head, slot, head_dim]"""
        shape = (len(self.layers), 2, batch, self.kv_heads, length, self.head_dim)
        return self.norm.weight.new_empty(shape)

    def forward(self, tokens, start, padding, cache):
        """Next-token logits for `tokens` [batch, new], which fill the cache from slot `start`.

        Each row's first `padding` slots hold no token.
        """
        slots = torch.arange(start + tokens.shape[1], device=tokens.device)
        new = slots[start:, None]
        # A token sees the real tokens before it, and itself, so that no softmax is empty.
        mask = (slots < new) & (slots >= padding[:, None, None, None]) | (slots == new)

        positions = new - padding[:, None, None, None]  # [batch, 1, new, 1]
        pairs = torch.arange(0, self.head_dim, 2, device=tokens.device)
        angles = positions * self.theta ** (-pairs / self.head_dim)

        x = self.embed_tokens(tokens)
        rotation = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer(x, rotation, mask, layer_cache[..., : len(slots), :])
        return self.lm_head(self.norm(x[:, -1]))


class Block(nn.Module):
    def __init__(self, config, kv_heads, head_dim):
        super().__init__()
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.input_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.self_attn = Attention(width, config["num_attention_heads"], kv_heads, head_dim)
        self.post_attention_layernorm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.mlp = FeedForward(width, inner)

    def forward(self, x, rotation, mask, cache):
        x = x + self.self_attn(self.input_layernorm(x), rotation, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Attention(nn.Module):
    def __init__(self, width, heads, kv_heads, head_dim):
        super().__init__()
        self.head_dim = head_dim
        self.q_proj = nn.Linear(width, heads * head_dim, bias=False)
        self.k_proj = nn.Linear(width, kv_heads * head_dim, bias=False)
        self.v_proj = nn.Linear(width, kv_heads * head_dim, bias=False)
        self.o_proj = nn.Linear(heads * head_dim, width, bias=False)

    def forward(self, x, rotation, mask, cache):
        batch, new, _ = x.shape
        q, k, v = (
            projection(x).view(batch, new, -1, self.head_dim).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        keys, values = cache  # views that end with the new tokens' slots
        keys[:, :, -new:], values[:, :, -new:] = rotate(k, *rotation), v
        y = F.scaled_dot_product_attention(
            rotate(q, *rotation), keys, values, mask, enable_gqa=True
        )
        return self.o_proj(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def rotate(x, cos, sin):
    """Rotary position embedding, pairing each head's first half with its second."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat((a * cos - b * sin, a * sin + b * cos), dim=-1)
