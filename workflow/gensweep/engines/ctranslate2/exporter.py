"""Converting with CTranslate2's own converter, and reading back what model.bin holds."""

import json
import os
import struct
from collections import Counter
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

from gensweep.core.tokens import Tokens
from gensweep.engines.base import Exported, Setup
from gensweep.engines.smoothing import SMOOTHED_TYPES, measure_peaks, smooth_by_peak

# Architectures whose conversion gives transformers' logits, which UMT5's and Pegasus's do not.
# Marian and mBART are left out because their converters drop a token or leave the start token open.
MODEL_TYPES = frozenset(
    """bart bloom codegen falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gptj llama
    m2m_100 mistral mt5 opt phi3 qwen2 qwen3 qwen3_moe t5""".split()  # noqa: SIM905
)
WEIGHTS = "model.bin"
SMOOTHING = "smoothing.json"
PEAKS = "activation_peaks.safetensors"
DEFAULT_SMOOTHING = 0.5
CALIBRATION_PASSAGES, CALIBRATION_TOKENS = 8, 128
STORED_TYPES = ("fp32", "int8", "int16", "int32", "fp16", "bf16")  # in the file format's order


def export_model(source: Path, target: Path, setup: Setup, previous: Path | None = None) -> None:
    """Convert the model with a vocabulary in which each token is its own id in decimal.

    Smoothing uses the activation peaks of the artifact `previous`, if that is given.
    """
    from ctranslate2.converters import TransformersConverter
    from safetensors.torch import load_file, save_file

    from gensweep.engines.ctranslate2.quantizer import quantize_weights
    from gensweep.engines.pretrained import create_id_tokenizer, load_pretrained

    model = load_pretrained(source, setup.model, "float32")
    if strength := _get_smoothing_strength(source, setup):
        if previous:
            stored = load_file(previous / PEAKS)
            peaks = [stored[str(index)] for index in range(len(stored))]
        else:
            peaks = measure_peaks(model, _encode_calibration_text(source, setup))
        smooth_by_peak(model, peaks, strength)
    _adapt_config(model.config)

    class Converter(TransformersConverter):
        def load_model(self, *_: Any, **__: Any) -> Any:
            return model

        def load_tokenizer(self, *_: Any, **__: Any) -> Any:
            return create_id_tokenizer(setup.model)  # it pads others with duplicate names

        def _load(self) -> Any:
            spec = super()._load()
            _set_sliding_windows(spec.decoder, model.config, setup.model.context)
            rotary = getattr(model.base_model, "rotary_emb", None)
            if getattr(rotary, "rope_type", None) == "yarn":
                _set_yarn(spec.decoder, rotary)
            if setup.precision == "int8" and setup.device == "cpu":
                spec._quantize = lambda _: quantize_weights(spec)
            return spec

    converter = Converter(str(source), trust_remote_code=setup.model.trust_remote_code)
    quantization = "int8_float32" if setup.precision == "int8" else "float32"
    converter.convert(str(target), quantization=quantization, force=True)
    if strength:
        (target / SMOOTHING).write_text(json.dumps({"strength": strength}))
        save_file({str(index): peak for index, peak in enumerate(peaks)}, target / PEAKS)


def can_smooth(setup: Setup) -> bool:
    return setup.precision == "int8" and setup.model.model_type in SMOOTHED_TYPES


def _get_smoothing_strength(source: Path, setup: Setup) -> float:
    """Calibration needs a tokenizer, which a model built from a bare config lacks."""
    by_default = can_smooth(setup) and any(source.glob("tokenizer*"))
    return float(setup.options.get("smoothing", DEFAULT_SMOOTHING if by_default else 0))


def _encode_calibration_text(source: Path, setup: Setup) -> list[Tokens]:
    """Built-in prose, never the user's prompts: quality is scored on those."""
    from transformers import AutoTokenizer

    from gensweep.core.passages import iterate_passages

    tokenizer = AutoTokenizer.from_pretrained(
        source, trust_remote_code=setup.model.trust_remote_code
    )
    passages = list(islice(iterate_passages(), CALIBRATION_PASSAGES))
    rows = tokenizer(passages, truncation=True, max_length=CALIBRATION_TOKENS)["input_ids"]
    return [[token for token in row if token < setup.model.vocab_size] for row in rows]


def _adapt_config(config: Any) -> None:
    """Put settings where the converter looks for them."""
    if config.model_type == "bart":  # it reads a key that only old configs have
        config.normalize_before = False
    rope = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in rope:  # its Gemma loaders look only here, and otherwise assume 10,000
        config.rope_theta = rope["rope_theta"]
    if rope.get("rope_type") == "yarn":  # it has none; `_set_yarn` expresses it as LongRoPE
        config.rope_parameters = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    if "long_factor" in rope:  # it would choose by the size of its table, not of the sequence
        rope["long_factor"] = rope["short_factor"]


def _set_sliding_windows(decoder: Any, config: Any, context: int | None) -> None:
    """The converter drops Phi-3's and Qwen's windows, and misplaces positions in Mistral's."""
    import numpy as np

    window = getattr(config, "sliding_window", None)
    if not window:
        return
    vars(decoder).pop("sliding_window", None)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(decoder.layer)
    for layer, kind in zip(decoder.layer, kinds, strict=True):
        slides = kind == "sliding_attention" and window < (context or window + 1)
        layer.self_attention.sliding_window = np.int32(window * slides)
        layer.self_attention.absolute_window = slides


def _set_yarn(decoder: Any, rotary: Any) -> None:
    """YaRN is a divisor for each frequency, and a factor on queries and keys."""
    import numpy as np
    from ctranslate2.specs.attention_spec import RotaryScalingType

    head_dim = 2 * len(rotary.inv_freq)
    unscaled = rotary.config.rope_theta ** (-np.arange(0, head_dim, 2) / head_dim)
    for layer in decoder.layer:
        attention, divisors = layer.self_attention, np.float32(unscaled / rotary.inv_freq.numpy())
        attention.rotary_scaling_type = np.int8(RotaryScalingType.Su)
        vars(attention).update(
            rotary_scaling_short_factor=divisors, rotary_scaling_long_factor=divisors
        )
        attention.queries_scale = np.float32(rotary.attention_scaling**2 * head_dim**-0.5)


def describe_artifact(path: Path, precision: str) -> Exported:
    """The formats of the matrix-multiply weights in the saved file."""
    formats: Counter[str] = Counter()
    for name, (stored, shape) in _read_variables(path / WEIGHTS).items():
        if name.endswith("/weight") and len(shape) == 2 and "/embeddings" not in name:
            formats[stored] += prod(shape)
    scheme = " + ".join(f"{stored} weights" for stored, _ in formats.most_common())
    if formats["int8"]:
        scheme += ", symmetric, per channel; dynamic int8 activations per token"
    if (path / SMOOTHING).is_file():
        scheme += f"; SmoothQuant {json.loads((path / SMOOTHING).read_bytes())['strength']}"
    share = formats["int8"] / formats.total()
    return Exported(scheme, share, promised_share=1.0 if precision == "int8" else 0.0)


def _read_variables(weights: Path) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each variable's type and shape. CTranslate2 has no call that lists them."""
    variables = {}
    with weights.open("rb") as file:
        _unpack(file, "I")  # format version
        _read_string(file)  # model kind
        _, count = _unpack(file, "II")
        for _ in range(count):
            name = _read_string(file)
            shape = _unpack(file, "I" * _unpack(file, "B")[0])
            stored, size_bytes = _unpack(file, "BI")
            file.seek(size_bytes, os.SEEK_CUR)
            variables[name] = (STORED_TYPES[stored], shape)
        for _ in range(_unpack(file, "I")[0]):
            alias, name = _read_string(file), _read_string(file)
            variables[alias] = variables[name]
    return variables


def _unpack(file: BinaryIO, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"={layout}", file.read(struct.calcsize(f"={layout}")))


def _read_string(file: BinaryIO) -> str:
    return file.read(_unpack(file, "H")[0])[:-1].decode()
