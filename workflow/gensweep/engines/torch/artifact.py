"""Writing, describing and strictly loading the torch engine's artifacts.

A float artifact is a save_pretrained directory. A quantized one is a config.json beside a file
that `quantized.py` writes.
"""

import gc
import math
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from safetensors import safe_open

from gensweep.core.errors import Unsupported, UserError
from gensweep.engines.base import FLOAT_TYPES, Exported, Setup
from gensweep.engines.pretrained import get_auto_class, load_pretrained
from gensweep.engines.torch import quantized
from gensweep.engines.torch.engine import MIN_CAPABILITY
from gensweep.engines.torch.restore import restore

FLOAT_NAMES = {"F32": "fp32", "BF16": "bf16", "F16": "fp16"}  # by safetensors' names
# A decoder is about half of its model, but some models pair a deep encoder with a shallow one.
PROMISED_SHARE = {
    "int8_dynamic": 1.0,
    "int8_decoder_dynamic": 0.3,
    "int8": 1.0,
    "int4": 1.0,
    "fp8": 1.0,
}
PROBE_TOKENS = 4


def export_model(source: Path, target: Path, setup: Setup) -> Exported:
    """Write the artifact, and prove that it reloads to the model that was in memory."""
    stored = _list_stored_floats(source)
    if stored == [setup.precision] or (stored and setup.precision == "fp32"):  # nothing is rounded
        _check_precision(source, setup)
        return Exported(f"{setup.precision} weights and activations")
    is_quantized_on_gpu = setup.precision not in FLOAT_TYPES and setup.device.startswith("cuda")
    device = resolve_device(setup.device) if is_quantized_on_gpu else "cpu"
    _select_quantized_kernels()
    if setup.precision in MIN_CAPABILITY:
        _check_capability(setup.precision, device)
    model = load_pretrained(source, setup.model, _get_dtype(setup))
    if setup.precision in FLOAT_TYPES:
        model.generation_config = _create_generation_config(setup)  # some on the Hub refuse to save
        model.save_pretrained(target)
    else:
        unbiased = [
            name for name, layer in model.named_modules() if getattr(layer, "bias", 0) is None
        ]
        quantized.quantize(model, setup.precision, device)
        for layer in map(model.get_submodule, unbiased):
            if callable(layer.bias):  # a dynamic layer; qnnpack gives it zeros that no config has
                layer.bias = lambda: None
        model.config.save_pretrained(target)
        quantized.save(model, target / quantized.FILE, setup.precision)
    expected = _compute_probe_logits(model)
    del model
    gc.collect()
    reloaded = _compute_probe_logits(_read_model(target, setup, device))
    if not expected.isfinite().all():
        raise UserError(f"{source} overflows at {setup.precision}. Use bf16 or fp32.")
    # Kernels may round differently on weights that are aligned differently in memory.
    tolerance = 1e-4 if _get_dtype(setup) == torch.float32 else 2e-2
    if not (reloaded - expected).abs().max() <= tolerance * expected.abs().max():
        raise RuntimeError(f"{target} gives other logits than the model that was saved to it")
    return inspect_artifact(target, setup)


def inspect_artifact(path: Path, setup: Setup) -> Exported:
    _check_precision(path, setup)
    if setup.precision not in FLOAT_TYPES:
        return Exported(*quantized.describe(path / quantized.FILE), PROMISED_SHARE[setup.precision])
    stored = _list_stored_floats(path)
    if stored == [setup.precision]:
        return Exported(f"{setup.precision} weights and activations")
    return Exported(f"{' and '.join(stored) or 'pickled'} weights, run in {setup.precision}")


def _list_stored_floats(path: Path) -> list[str]:
    """The float precisions of the weights in `path`, commonest first."""
    counts: Counter[str] = Counter()
    for file in path.glob("model*.safetensors"):
        with safe_open(file, "pt") as weights:
            for tensor in map(weights.get_slice, weights.keys()):
                counts[tensor.get_dtype()] += math.prod(tensor.get_shape())
    return [FLOAT_NAMES[dtype] for dtype, _ in counts.most_common() if dtype in FLOAT_NAMES]


def _check_capability(precision: str, device: str) -> None:
    required, actual = MIN_CAPABILITY[precision], torch.cuda.get_device_capability(device)
    if actual < required:
        raise Unsupported(
            f"{precision} needs compute capability {required[0]}.{required[1]}, and the "
            f"{torch.cuda.get_device_name(device)} has {actual[0]}.{actual[1]}; use int8"
        )


def load_model(path: Path, setup: Setup) -> Any:
    _select_quantized_kernels()
    model = _read_model(path, setup, resolve_device(setup.device))
    model.generation_config = _create_generation_config(setup)
    return model


def _select_quantized_kernels() -> None:
    """On macOS torch selects none, and dynamic int8 layers then fail to pack their weights."""
    if torch.backends.quantized.engine == "none":
        torch.backends.quantized.engine = "qnnpack"


def resolve_device(name: str) -> str:
    kind, _, index = name.partition(":")
    count = 1 if kind == "cpu" else getattr(torch, kind).device_count()
    if int(index or 0) >= count:
        raise UserError(
            f"device {name} is absent: torch {torch.__version__} sees {count} {kind} devices. "
            "Use device: cpu, or a machine and a build of torch that have it."
        )
    return name


def _read_model(path: Path, setup: Setup, device: str) -> Any:
    _check_precision(path, setup)
    attention, remote = setup.options.get("attention"), setup.model.trust_remote_code
    if setup.precision in FLOAT_TYPES:
        return load_pretrained(path, setup.model, _get_dtype(setup), attention).to(device)
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=remote)
    with init_empty_weights(include_buffers=False):
        model = get_auto_class(setup.model).from_config(
            config, trust_remote_code=remote, attn_implementation=attention
        )
    try:
        return restore(model, path / quantized.FILE, device)
    except (KeyError, AttributeError, ValueError) as error:
        raise UserError(
            f"{path / quantized.FILE} does not fit its config.json: {error}. Export it again."
        ) from error


def _check_precision(path: Path, setup: Setup) -> None:
    """Floats may be cast to other floats. Nothing else may run under another precision's name."""
    if (path / quantized.FILE).exists():
        held = quantized.read_precision(path / quantized.FILE)
        if held != setup.precision:
            raise UserError(f"{path} holds {held}, not {setup.precision}. Set precision: {held}.")
    elif "quantization_config" in transformers.PreTrainedConfig.get_config_dict(path)[0]:
        raise UserError(
            f"{path} was quantized by another tool, so it is not {setup.precision}. "
            "Name the unquantized model, and let the variant's precision quantize it."
        )
    elif setup.precision not in FLOAT_TYPES:
        raise UserError(
            f"{path} holds float weights, not {setup.precision}. Set precision to fp32, bf16 or "
            "fp16, or name this directory as a model so that it is quantized."
        )


def _get_dtype(setup: Setup) -> Any:
    if setup.precision in FLOAT_TYPES:
        return getattr(torch, FLOAT_TYPES[setup.precision])
    return torch.bfloat16 if setup.device.startswith("cuda") else torch.float32


def _create_generation_config(setup: Setup) -> Any:
    return transformers.GenerationConfig(
        eos_token_id=list(setup.model.eos_ids) or None,
        pad_token_id=setup.model.pad_id,
        decoder_start_token_id=setup.model.decoder_start_id,
        forced_bos_token_id=setup.model.first_token_id,
    )


def _compute_probe_logits(model: Any) -> torch.Tensor:
    ids = torch.arange(1, PROBE_TOKENS + 1, device=model.device)[None]
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, **decoder, use_cache=False).logits.float().cpu()
