"""Specs of the stages that download and prepare a model and encode its prompts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gensweep.engines.base import ModelInfo


@dataclass(frozen=True)
class DownloadSpec:
    """download_model's job."""

    entry: Path
    repo: str
    commit: str
    files: list[str]


@dataclass(frozen=True)
class NormalizationSpec:
    """A view of `source` that every engine loads alike: links to its files, and corrections."""

    entry: Path
    source: Path
    links: dict[str, Path]  # by name in the view
    documents: dict[str, dict[str, Any]]  # JSON files with new content
    unused_tensors: dict[str, list[str]]  # by safetensors file, which is copied without them


@dataclass(frozen=True)
class MergeSpec:
    """`source` with `adapter` merged into its weights."""

    entry: Path
    source: Path
    adapter: Path
    info: ModelInfo  # of the result
    tokenizer_files: dict[str, Path]


@dataclass(frozen=True)
class RandomWeightsSpec:
    """The architecture of `source`, with random weights."""

    entry: Path
    source: Path
    info: ModelInfo
    overrides: dict[str, Any]


PreparationSpec = NormalizationSpec | MergeSpec | RandomWeightsSpec  # prepare_model's job


@dataclass(frozen=True)
class PromptSet:
    """Prompts to encode: a dataset's, or `rows` cuts of exactly `prompt_tokens`."""

    entry: Path
    sample: Path | None
    chat_template: bool | None = None
    max_input_tokens: int | None = None
    prompt_tokens: int | None = None
    rows: int = 1
    for_quality: bool = False  # for supplements: more of the dataset, then built-in prompts
    template_kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EncodingSpec:
    """encode_prompts' job."""

    tokenizer: Path
    source: Path
    info: ModelInfo
    sets: list[PromptSet]
