"""Running ONNX Runtime GenAI's builder on a transformers directory."""

import copy
import json
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from onnxruntime_genai.models import builder
from transformers import AutoTokenizer

from gensweep.core.errors import Unsupported, UserError, suggest_choice
from gensweep.engines.base import Setup
from gensweep.engines.onnxruntime.engine import CONFIG, GRAPH, TARGET_GRAPH
from gensweep.engines.onnxruntime.graph import prune_output_layer
from gensweep.engines.pretrained import load_pretrained
from gensweep.engines.smoothing import LLAMA_TYPES, smooth_by_rms

INT8_LAYERS = {
    "none": "",
    "output": "last_matmul:int8",
    "sensitive": "last_matmul:int8,mixed_layers:int8",
}
CHOICES: dict[str, tuple[Any, ...]] = {  # the first is the default
    "block_size": (32, 16, 64, 128, 256),
    "accuracy_level": (4, 1),
    "algorithm": ("default", "rtn", "k_quant"),
    "symmetric": (True, False),
    "int8_layers": tuple(INT8_LAYERS),
    "smooth": (True, False),
}
INT8_DEFAULTS = {"block_size": 64}  # a much faster prefill than 32, for little agreement
CALIBRATION = """\
The ferry left at 6:40, an hour late, and most of the 212 passengers slept through the crossing.
"Why does ice float?" she asked. Water expands as it freezes, so ice is about 9% less dense.

def mean(values):
    return sum(values) / len(values) if values else None

SELECT city, COUNT(*) FROM orders WHERE total > 100 GROUP BY city;

To plant a tree, first dig a hole twice as wide as its roots. Then water it well every week.
"""


def export_model(source: Path, target: Path, setup: Setup) -> None:
    build_graph(source, target, setup)
    write_pruned_graphs(target, setup)


def write_pruned_graphs(target: Path, setup: Setup) -> None:
    """Turn the builder's graph into the two that the engine loads."""
    prune_output_layer(target / GRAPH, target / TARGET_GRAPH, smoothed=_uses_smoothing(setup))


def build_graph(
    source: Path, target: Path, setup: Setup, float_models: list[Any] | None = None
) -> None:
    """Run the builder. `float_models` receives an fp32 copy of the model that it quantizes."""

    def load_weights(graph_builder: Any, _: str) -> Any:
        model = _load_weights(graph_builder, source, setup)
        if float_models is not None:
            float_models.append(copy.deepcopy(model).float().requires_grad_(False))
        return model

    options = [f"{name}={value}" for name, value in _get_builder_options(setup).items()]
    provider = setup.device.partition(":")[0]
    # The builder's own loader would fill missing weights at random, and unpickle unasked.
    strict_loading = patch.object(builder.Model, "load_weights", load_weights)
    with tempfile.TemporaryDirectory() as scratch, strict_loading:
        arguments = (None, str(source), str(target), setup.precision, provider, scratch)
        parsed = builder.parse_extra_options(*arguments, options)
        if setup.model.context:  # RoPE scaling can extend it past max_position_embeddings
            parsed["hf_details"]["hf_config"].max_position_embeddings = setup.model.context
        builder.create_model(*arguments, **parsed)
    config = json.loads((target / CONFIG).read_bytes())
    config["model"]["eos_token_id"] = setup.model.eos_ids  # the builder adds the tokenizer's
    (target / CONFIG).write_text(json.dumps(config, indent=2))


def _load_weights(graph_builder: Any, source: Path, setup: Setup) -> Any:
    model = load_pretrained(source, setup.model, "auto")
    _check_zero_points(model, setup)
    if _uses_smoothing(setup):
        remote = setup.model.trust_remote_code
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=remote)
        smooth_by_rms(model, tokenizer.encode(CALIBRATION)[: setup.model.context])
    for weight in model.parameters():
        if weight.ndim == 1:  # the builder adds 1 to Gemma's norms, which bf16 would round
            weight.data = weight.data.float()
    if scale := getattr(model.get_input_embeddings(), "scalar_embed_scale", None):
        graph_builder.embed_attrs["scale"] = scale  # it would round Gemma's to two decimals
    if graph_builder.rope_attrs["mscale_policy"] == "yarn":
        rotary = model.model.rotary_emb  # the builder lacks YaRN's defaults and its rounding
        graph_builder.make_inv_freq_rescaled = lambda _: rotary.inv_freq
        graph_builder.rope_attrs["mscale"] = rotary.attention_scaling
    if uses_rope := getattr(model.config, "no_rope_layers", None):  # SmolLM3: 1 means RoPE
        add_rope = graph_builder.make_attention_qk_rope  # which it would call for every layer
        graph_builder.make_attention_qk_rope = lambda layer, **arguments: (
            add_rope(layer, **arguments) if uses_rope[layer] else ("", "")
        )
    return model


def _check_zero_points(model: Any, setup: Setup) -> None:
    """rtn and k_quant pack 4-bit zero points in pairs, and crash on a row that has one over."""
    if setup.precision != "int4":
        return
    algorithm = _get_option(setup, "algorithm")
    packs = algorithm == "k_quant" or (algorithm, _get_option(setup, "symmetric")) == (
        "rtn",
        "false",
    )
    if not packs:
        return
    block = int(_get_option(setup, "block_size"))
    for layer in model.modules():
        if math.ceil(getattr(layer, "in_features", 0) / block) % 2:
            raise Unsupported(
                f"ONNX Runtime's {algorithm} needs an even number of blocks in a row, and one has "
                f"{layer.in_features} weights; choose a smaller block_size than {block}, or the "
                "default algorithm"
            )


def _uses_smoothing(setup: Setup) -> bool:
    possible = setup.precision != "fp32" and setup.model.model_type in LLAMA_TYPES
    return possible and _get_option(setup, "smooth") == "true"


def _get_builder_options(setup: Setup) -> dict[str, Any]:
    options: dict[str, Any] = {
        "hf_token": False,
        "hf_remote": setup.model.trust_remote_code,
        "windowed_kv_cache": False,  # it drops keys that a rewind needs back
        "shared_embeddings": False,  # with mixed precision, it writes a graph that cannot load
    }
    if setup.precision != "fp32":
        options["block_size"] = _get_option(setup, "block_size")
        options["algo_config"] = _get_option(setup, "algorithm")
        options["is_symmetric"] = _get_option(setup, "symmetric")
        if setup.device == "cpu":
            options["accuracy_level"] = _get_option(setup, "accuracy_level")
    if setup.precision == "int4" and (layers := INT8_LAYERS[_get_option(setup, "int8_layers")]):
        options["matmul_mixed_precision"] = layers
    return options


def _get_option(setup: Setup, name: str) -> Any:
    defaults = INT8_DEFAULTS if setup.precision == "int8" else {}
    value = setup.options.get(name, defaults.get(name, CHOICES[name][0]))
    choices = [str(choice).lower() for choice in CHOICES[name]]
    if str(value).lower() not in choices:
        raise UserError(f"options.{name} cannot be {value!r}. {suggest_choice(value, choices)}")
    return str(value).lower()
