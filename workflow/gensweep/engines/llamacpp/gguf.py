"""What a GGUF file holds, read with the ggml library that will run it."""

import ctypes
import re
from collections import Counter
from ctypes import c_bool, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from llama_cpp._ggml import libggml

from gensweep.core.errors import UserError
from gensweep.engines.base import Exported
from gensweep.engines.llamacpp.runtime import describe_failure

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
POSITION_TABLES = ("position_embd.weight", "attn_rel_b.weight")
FLOAT_TYPES = {"F32", "F16", "BF16"}


class Matrix(NamedTuple):
    type: str
    weights: int


class _InitParams(ctypes.Structure):
    _fields_ = (("no_alloc", c_bool), ("tensors", ctypes.POINTER(c_void_p)))


def _bind_ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, libggml))


def describe_artifact(file: Path, promised_share: float = 0.0) -> Exported:
    """The types of the weights that are multiplied. A file's name and header can claim anything."""
    matrices = {
        name: m for shard in _list_shards(file) for name, m in _read_matrices(shard).items()
    }
    if "output.weight" in matrices:  # otherwise the embedding is the output layer too
        matrices.pop("token_embd.weight", None)
    counts: Counter[str] = Counter()
    for name, matrix in matrices.items():
        if not name.endswith(POSITION_TABLES):
            counts[matrix.type] += matrix.weights
    if not counts:
        raise UserError(f"{file} holds no weights. Name a language model's .gguf file.")
    shares = {name: count / counts.total() for name, count in counts.most_common()}
    mix = ", ".join(f"{share:.0%} {name}" for name, share in shares.items())
    quantized = sum(count for name, count in counts.items() if name not in FLOAT_TYPES)
    return Exported(f"GGUF, {mix}", quantized / counts.total(), promised_share)


def _list_shards(first: Path) -> list[Path]:
    if not (match := SHARD.search(first.name)):
        return [first]
    stem, count = first.name[: match.start()], match[2]
    return [first.with_name(f"{stem}-{i + 1:05}-of-{count}.gguf") for i in range(int(count))]


def _read_matrices(file: Path) -> dict[str, Matrix]:
    tensors = c_void_p()
    read = _bind_ggml_function("gguf_init_from_file", c_void_p, c_char_p, _InitParams)
    header = read(bytes(file), _InitParams(True, ctypes.pointer(tensors)))
    if not header:
        raise UserError(f"{describe_failure(f'read {file}')} Name a complete .gguf file.")
    matrices = {}
    for index in range(_bind_ggml_function("gguf_get_n_tensors", c_int64, c_void_p)(header)):
        name = _bind_ggml_function("gguf_get_tensor_name", c_char_p, c_void_p, c_int64)(
            header, index
        )
        kind = _bind_ggml_function("gguf_get_tensor_type", c_int, c_void_p, c_int64)(header, index)
        tensor = _bind_ggml_function("ggml_get_tensor", c_void_p, c_void_p, c_char_p)(tensors, name)
        if _bind_ggml_function("ggml_n_dims", c_int, c_void_p)(tensor) > 1:
            matrices[name.decode()] = Matrix(
                type=_bind_ggml_function("ggml_type_name", c_char_p, c_int)(kind).decode().upper(),
                weights=_bind_ggml_function("ggml_nelements", c_int64, c_void_p)(tensor),
            )
    _bind_ggml_function("gguf_free", None, c_void_p)(header)
    _bind_ggml_function("ggml_free", None, c_void_p)(tensors)
    return matrices
