"""The environment of every process that imports an engine or a Hub client."""

import os

PRIVACY_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # also covers NNCF and optimum-intel, which send through it
    "ORT_DISABLE_TELEMETRY": "1",
    "USE_HUB_KERNELS": "0",  # or transformers swaps layers for code that it fetches from the Hub
}

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# The loader, the allocator, thread pools, math libraries and engines read these.
RUNTIME_PREFIXES = (
    *("LD_", "DYLD_", "GLIBC_TUNABLES", "MALLOC_", "TCMALLOC_", "MIMALLOC_", "PYTHONMALLOC"),
    *("PYTHON_JIT", "PYTHON_GIL", "OMP_", "GOMP_", "KMP_", "TBB_"),
    *("MKL_", "ONEDNN_", "DNNL_", "OPENBLAS_", "FBGEMM_", "ATEN_", "TORCH", "PYTORCH_", "TRITON_"),
    *("CUDA_", "CUBLAS", "CUDNN_", "NVIDIA_TF32_", "TRANSFORMERS_SDPA_"),
    *("CT2_", "OV_", "ORT_", "ORTGENAI_", "GGML_", "LLAMA_"),
)
# These name a device or a directory, and decide no speed.
INERT_SUFFIXES = ("_VISIBLE_DEVICES", "_CACHE_DIR", "_HOME", "_CACHE")


def get_runtime_variables() -> dict[str, str]:
    """The user's variables that can change an engine's speed or its rounding."""
    overridden = build_engine_variables(1)
    return {
        name: value
        for name, value in os.environ.items()
        if name.startswith(RUNTIME_PREFIXES)
        and not name.endswith(INERT_SUFFIXES)
        and name not in overridden
    }


def build_engine_variables(threads: int) -> dict[str, str]:
    """No telemetry, network, remote code or progress bars, and thread pools of `threads`."""
    return {
        **PRIVACY_VARIABLES,
        **dict.fromkeys(THREAD_VARIABLES, str(threads)),
        "OPENBLAS_NUM_THREADS": "1",  # numpy's pool would spin beside the engine's
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
