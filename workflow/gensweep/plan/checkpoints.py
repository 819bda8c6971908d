"""What a model's or an adapter's files hold, read once for each content and then cached."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gensweep.config.model import Model
from gensweep.core import model_files, tokenizer_files
from gensweep.core.errors import UserError
from gensweep.core.model_files import ADAPTER_CONFIG, TensorHeader, filter_files
from gensweep.store import hub

DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True)
class Repository:
    """A Hub repository at one commit, or a local directory."""

    source: str
    pin: hub.Pin

    def get_path(self, name: str) -> Path:
        """A readable copy of a small file."""
        if not self.pin.commit:
            return Path(self.source, name)
        size = self.pin.sizes.get(name)
        return hub.download_intact_file(self.source, self.pin.commit, name, size)

    def get_paths(self, *patterns: str) -> dict[str, Path]:
        """`get_path` of each file that matches a pattern."""
        return {name: self.get_path(name) for name in filter_files(self.pin.files, *patterns)}

    def read_tensor_headers(self, name: str) -> dict[str, TensorHeader]:
        """A safetensors file's header. No weights are downloaded."""
        if self.pin.commit:
            return hub.fetch_tensor_headers(self.source, self.pin.commit, name)
        return model_files.read_tensor_headers(self.get_path(name))

    def read_json(self, name: str) -> dict[str, Any]:
        """A JSON file's content; empty if there is no such file."""
        return model_files.read_json_object(self.get_path(name)) if name in self.pin.files else {}


@dataclass(frozen=True)
class Contents:
    """The facts about a repository that its config.json does not give."""

    weight_files: list[str]  # those that transformers or peft loads
    parameter_count: int  # 0 without safetensors
    dtype: str | None  # of most weights
    embedding_row_count: int | None  # of an adapter that saved its embeddings
    end_token_ids: list[int]  # according to the tokenizer
    unused_tensors: dict[str, list[str]]  # by file
    documents: dict[str, dict[str, Any]]  # JSON files that need new content
    auto_maps: dict[str, dict[str, Any]]  # config files that name code in another repository


def inspect_repository(repository: Repository, model: Model, is_adapter: bool) -> Contents:
    """Read the headers of the weights, and the tokenizer's files."""
    weight_files = _select_weight_files(repository, model, is_adapter)
    headers = {
        name: repository.read_tensor_headers(name)
        for name in weight_files
        if name.endswith(".safetensors")
    }
    # A model with its own code may define the head, and peft ignores one in an adapter.
    keeps_heads = is_adapter or "auto_map" in repository.pin.config
    unused = {
        file: names
        for file, tensors in headers.items()
        if not keeps_heads and (names := list(filter(model_files.is_value_head, tensors)))
    }
    loaded = {
        name: header
        for file, tensors in headers.items()
        for name, header in tensors.items()
        if name not in unused.get(file, ())
    }
    counts: Counter[str] = Counter()
    for header in loaded.values():
        counts[header.dtype] += math.prod(header.shape)

    parsed = repository.get_paths(*tokenizer_files.PARSED_FILES)
    documents = tokenizer_files.upgrade_special_tokens(parsed)
    if unused and (index_name := weight_files[0]).endswith(".index.json"):
        index = repository.read_json(index_name)
        weight_map = {name: file for name, file in index["weight_map"].items() if name in loaded}
        documents[index_name] = index | {"weight_map": weight_map}
    configs = {
        name: documents.get(name) or repository.read_json(name)
        for name in ("config.json", "tokenizer_config.json")
    }
    return Contents(
        weight_files=weight_files,
        parameter_count=counts.total(),
        dtype=DTYPES.get(counts.most_common(1)[0][0]) if counts else None,
        embedding_row_count=model_files.count_embedding_rows(loaded) if is_adapter else None,
        end_token_ids=tokenizer_files.find_end_token_ids(parsed),
        unused_tensors=unused,
        documents=documents,
        auto_maps={name: one for name, one in configs.items() if "--" in str(one.get("auto_map"))},
    )


def _select_weight_files(repository: Repository, model: Model, is_adapter: bool) -> list[str]:
    if model.weights == "random":
        return []
    source, pin = repository.source, repository.pin
    safe, pickled = model_files.SAFE_WEIGHTS, model_files.PICKLED_WEIGHTS
    candidates: tuple[str, ...] = model_files.ADAPTER_WEIGHTS if is_adapter else (*safe, *pickled)
    if not is_adapter and (explicit := pin.config.get("transformers_weights")):
        candidates = (explicit,)
    found = [name for name in candidates if name in pin.files]
    if found and ".safetensors" not in found[0] and not model.allow_pickle:
        raise UserError(
            f"{source} has only pickled weights ({found[0]}). "
            "If you trust it, set `allow_pickle: true` on the model."
        )
    if not found and is_adapter:
        raise UserError(f"{source} has no {candidates[0]}. Name a directory that peft saved.")
    if not found and pin.commit:
        raise UserError(f"{source} has no safetensors weights on the Hub or in its local copy.")
    return model_files.list_weight_files(candidates, pin.files, repository.get_path)


def check_adapter_files(repository: Repository, model: Model) -> None:
    """Refuse a `source` that is an adapter, or of which it is unknown whether it includes one."""
    source, files = repository.source, repository.pin.files
    if ADAPTER_CONFIG not in files:
        return
    has_weights = filter_files(files, *model_files.SAFE_WEIGHTS, *model_files.PICKLED_WEIGHTS)
    if "config.json" not in files or not (has_weights or model.weights == "random"):
        base = repository.read_json(ADAPTER_CONFIG).get("base_model_name_or_path") or "BASE_MODEL"
        raise UserError(
            f"{source} is an adapter, not a model. Write {{source: {base}, adapter: {source}}}."
        )
    if not (model.merged or model.adapter == source or model.weights == "random"):
        raise UserError(
            f"{source} holds {ADAPTER_CONFIG} beside full weights, and transformers would apply "
            "the adapter to them. If they already include it, set `merged: true` on the model; "
            f"if they are the base model's, set `adapter: {source}`."
        )
