"""Reading a transformers directory without importing transformers."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from gensweep.core.errors import UserError

# In transformers' order of precedence. An index lists its shards in `weight_map`.
SAFE_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
PICKLED_WEIGHTS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "max_sequence_length",
)
# An adapter's tensors that have an axis over the vocabulary, and that axis.
VOCABULARY_AXES = {
    r"\.(embed_tokens|embed_in|embed_out|lm_head|wte|shared)(\.token_adapter)?(\.base_layer)?"
    r"\.weight$": 0,
    r"\.(embed_tokens|embed_in|wte|shared)\.lora_embedding_A$": 1,
    r"\.(embed_out|lm_head)\.lora_B\.weight$": 0,
}
MAX_HEADER_BYTES = 100_000_000  # the safetensors format's limit


@dataclass(frozen=True)
class TensorHeader:
    """A tensor's entry in the header of a safetensors file."""

    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]  # in bytes, from the end of the header


def read_configs(directory: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A transformers directory's config and its generation config, which may be absent."""
    generation = directory / "generation_config.json"
    return (
        read_json_object(directory / "config.json"),
        read_json_object(generation) if generation.exists() else {},
    )


def read_json_object(path: Path) -> dict[str, Any]:
    """The content of one of a model's JSON files."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        raise UserError(
            f"{path} is missing. Name a directory that save_pretrained wrote."
        ) from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is not a JSON object: {error}.") from None


def get_text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model's settings, which a multimodal config nests under `text_config`."""
    nested = config.get("text_config") or {}
    return {**config, **{key: value for key, value in nested.items() if value is not None}}


def build_generation_config(
    config: Mapping[str, Any], generation: Mapping[str, Any], eos_ids: tuple[int, ...]
) -> dict[str, Any]:
    """The content of a generation_config.json in which generation stops at `eos_ids`."""
    token_ids = {key: value for key, value in config.items() if key.endswith("_token_id")}
    result = {**token_ids, **generation, "eos_token_id": list(eos_ids) or None}
    result.pop("_from_model_config", None)  # or transformers may rebuild it from config.json
    return result


def filter_files(files: Collection[str], *patterns: str) -> list[str]:
    """The relative paths that match a glob pattern. `*` does not match a separator."""
    return [
        name
        for name in files
        if any(fnmatch(name, glob) and name.count("/") == glob.count("/") for glob in patterns)
    ]


def list_weight_files(
    candidates: tuple[str, ...], files: Collection[str], get_path: Callable[[str], Path]
) -> list[str]:
    """The first of `candidates` that is among `files` and, if it is an index, its shards."""
    name = next((candidate for candidate in candidates if candidate in files), None)
    if name is None or not name.endswith(".index.json"):
        return [name] if name else []
    index = get_path(name)
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise UserError(f"{index} has no weight_map. Save the model again with save_pretrained.")
    shards = sorted(set(map(str, weight_map.values())))
    if missing := [shard for shard in shards if shard not in files]:
        raise UserError(f"{index} lists {missing[0]}, which is missing. Fetch the model again.")
    return [name, *shards]


def read_tensor_headers(path: Path) -> dict[str, TensorHeader]:
    """The tensors in a safetensors file, by name. It reads no weights."""
    try:
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            entries = dict(json.loads(file.read(min(header_size, MAX_HEADER_BYTES))))
        entries.pop("__metadata__", None)
        headers = {name: TensorHeader(**entry) for name, entry in entries.items()}
        data_size = max((header.data_offsets[1] for header in headers.values()), default=0)
        if 8 + header_size + data_size == path.stat().st_size:
            return headers
    except (ValueError, TypeError):
        pass
    raise UserError(
        f"{path} is not a complete safetensors file. Copy it again or, in a git clone, "
        "run `git lfs pull`."
    )


def count_embedding_rows(adapter_tensors: Mapping[str, Any]) -> int | None:
    """The vocabulary size with which an adapter was trained, if a tensor's `shape` shows it."""
    for name, tensor in adapter_tensors.items():
        for pattern, axis in VOCABULARY_AXES.items():
            if re.search(pattern, name):
                return int(tensor.shape[axis])
    return None


def is_value_head(tensor_name: str) -> bool:
    """Whether the tensor belongs to a PPO critic, which generation does not use."""
    return not {"v_head", "value_head"}.isdisjoint(tensor_name.split("."))
