"""settings.json, and the layout of a shipped directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gensweep.core.errors import UserError
from gensweep.core.machine import Machine
from gensweep.engines.base import Decoding, Setup
from gensweep.specs.servers import Endpoint, LaunchedServer
from gensweep.store.cache import read_json

SETTINGS_FILE, CHECK_FILE = "settings.json", "check.json"
TOKENIZER_DIRECTORY = "tokenizer"  # as transformers loads it, with the chat template
DECODER_DIRECTORY = "tokenizer/decoder"  # as `data.tokenizer` saves it, for generated tokens
KERNEL_DIRECTORY = ".kernels"
REFRESH_REQUIREMENTS = "requirements-refresh.txt"
EXPORT_REQUIREMENTS, EXPORT_ENVIRONMENT = "requirements-export.txt", ".venv-export"


@dataclass(frozen=True)
class ModelSettings:
    """What an engine loads. Paths are relative to the shipped directory."""

    engine: str  # a built-in engine's name, or a plug-in's `file.py:Class`
    path: Path
    setup: Setup


@dataclass(frozen=True)
class SpeculationSettings:
    """As `Speculation`."""

    draft: ModelSettings | None
    max_draft: int
    ngram: bool
    assisted: bool


@dataclass(frozen=True)
class ServerSettings:
    """The server, and how requests are sent to it."""

    target: LaunchedServer | Endpoint
    context_tokens: int  # the most that one request may need, prompt and output together
    concurrency: int
    disable_cache: bool
    json_schema: dict[str, Any] | None


@dataclass(frozen=True)
class RefreshSettings:
    """How `refresh` applies a new adapter."""

    base: Path | None = None  # the model without an adapter
    has_export_environment: bool = False  # the exporter runs in `EXPORT_ENVIRONMENT`
    refusal: str | None = None  # why there is no `base`


@dataclass(frozen=True)
class PromptSettings:
    """How a prompt becomes token ids."""

    system: str | None
    template: str | None
    prompt_field: str | None  # the dataset's `field`
    default_fields: dict[str, Any]  # a system message or tools that all sampled records share
    has_schema: bool  # truncation shortens the record's `schema` field
    chat_template: bool | None
    chat_template_kwargs: dict[str, Any]
    max_input_tokens: int | None


@dataclass(frozen=True)
class Settings:
    """All that decides a shipped directory's output and speed."""

    cell_id: str
    machine: Machine  # on which the cell was measured
    gpu: str | None
    prompts: PromptSettings
    decoding: Decoding
    stop: tuple[str, ...]
    max_total_tokens: int | None
    longest_output_tokens: int  # among the timed outputs
    batch_size: int
    model: ModelSettings
    speculation: SpeculationSettings | None
    server: ServerSettings | None
    refresh: RefreshSettings


def read_shipped_file[T](path: Path, kind: type[T]) -> T:
    """The content of settings.json or check.json, which a user may have edited."""
    try:
        return read_json(path, kind)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Copy the whole shipped directory.") from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "the file"
        raise UserError(f"{path}: {key}: {first['msg']}. Correct it, or ship again.") from None
