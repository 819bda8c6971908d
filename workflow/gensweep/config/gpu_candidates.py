"""The variants that are worth timing on an NVIDIA GPU."""

from typing import Any

from gensweep.core.errors import UserError
from gensweep.core.gpu import find_gpu
from gensweep.engines import get_unsupported_reason
from gensweep.engines.base import ModelInfo, Setup
from gensweep.engines.torch.engine import MIN_CAPABILITY, Torch
from gensweep.servers.vllm import Vllm

MIN_BF16_CAPABILITY = (8, 0)  # earlier GPUs emulate bf16
MIN_COMPILE_CAPABILITY = (7, 0)  # Triton's


def list_gpu_variants(info: ModelInfo, device: str = "cuda") -> dict[str, dict[str, Any]]:
    """Entries of `variants:` for one model, with no axes. The first is `baseline`.

    Empty if `device` names no GPU that is present.
    """
    if not (gpu := find_gpu(device)):
        return {}
    half_precision = "bf16" if gpu.capability >= MIN_BF16_CAPABILITY else "fp16"
    baseline = {"engine": "torch", "precision": half_precision, "device": device}
    variants: dict[str, dict[str, Any]] = {"baseline": baseline}
    compiled = baseline | {"compile": gpu.capability >= MIN_COMPILE_CAPABILITY}
    static_setup = Setup(info, half_precision, device=device, options={"decode": "static"})
    if not get_unsupported_reason(Torch, static_setup):
        quantized = [name for name in ("fp8", "int4") if gpu.capability >= MIN_CAPABILITY[name]]
        for precision in (half_precision, *quantized):
            settings = {"precision": precision, "options": {"decode": "static"}}
            variants[f"static_{precision}"] = compiled | settings
    elif compiled["compile"]:
        variants["compiled"] = compiled
    if not info.encoder_decoder and _is_vllm_installed():
        variants["vllm"] = baseline | {"engine": "vllm"}
    return variants


def _is_vllm_installed() -> bool:
    try:
        Vllm.find_program(None)
    except UserError:
        return False
    return True
