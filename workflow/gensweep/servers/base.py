"""The protocol between gensweep and a server. Importing a launcher imports no library."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from gensweep.core.errors import Unsupported, suggest_choice
from gensweep.engines.base import Decoding, Setup
from gensweep.servers.messages import Call, Chunk, Json, Request

HOST = "127.0.0.1"
ARGS_OPTION = {"args": "further command-line arguments, as one string"}


class Fetch(Protocol):
    """An untimed GET, or with `body` a POST, that returns the JSON object or raises HttpError."""

    def __call__(self, path: str, body: Json | None = None) -> Json: ...


@dataclass(frozen=True)
class Launch:
    """What a launcher serves, and where. An endpoint has no program, port or directory."""

    setup: Setup  # with the export engine's precision, and the server's options and threads
    path: Path  # the artifact
    source: Path  # the transformers directory that it was exported from
    tokenizer_file: Path
    context_tokens: int  # the most that one request needs, prompt and output together
    api: str | None = None
    served_model: str | None = None
    program: str = ""
    command: str | None = None
    port: int = 0
    directory: Path = field(default_factory=Path)  # empty, and deleted when the server ends


class Launcher:
    """One kind of server. An instance belongs to one run of it."""

    export_engine: ClassVar[str] = "torch"  # the engine whose cached export is served
    precisions: ClassVar[Mapping[str, str]] = {}  # name -> that engine's; empty accepts any name
    default_precision: ClassVar[str]
    options: ClassVar[Mapping[str, str]] = {}  # name -> meaning
    packages: ClassVar[tuple[str, ...]] = ()  # the Python distributions that the server consists of
    can_disable_cache: ClassVar[bool] = False
    can_force_length: ClassVar[bool] = True
    has_json_schema: ClassVar[bool] = True
    can_compile: ClassVar[bool] = False
    apis: ClassVar[tuple[str, ...]] = ("completions",)  # the values that `api` may take

    base_path: ClassVar[str] = ""  # of a launched server's base URL
    health_path: ClassVar[str] = "/health"  # succeeds once `connect` can be called
    ignored_variables: ClassVar[tuple[str, ...]] = ()  # prefixes that the server must not inherit

    def __init__(self, launch: Launch) -> None:
        self.launch, self.api = launch, launch.api or "completions"
        if self.api not in self.apis:
            raise Unsupported(f"gensweep does not call this server with api: {self.api}")

    @classmethod
    def find_program(cls, python: str | None) -> tuple[str, str]:
        """The absolute path of the executable or its Python, and the server's version."""
        raise NotImplementedError

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding, has_messages: bool) -> str | None:
        """Why the server cannot run this. `setup.options` holds the server's options."""
        if setup.model.encoder_decoder:
            return "servers run decoder-only models"
        if decoding.num_beams > 1:
            return "servers do not stream beam search"
        if decoding.force_length and not cls.can_force_length:
            return "the server cannot force an output length; use max_new_tokens"
        if setup.compile and not cls.can_compile:
            return "the server has no `compile` setting"
        for name, value in setup.options.items():
            if name not in cls.options:
                return f"the server has no option {name!r}. {suggest_choice(name, cls.options)}"
            if problem := _describe_invalid_option(name, value):
                return f"options.{name} must be {problem}, not {value!r}"
        return None

    def prepare_files(self) -> None:
        """Write what the server needs into `launch.directory`. This is not part of `load_s`."""

    def build_command(self) -> list[str]:
        """The arguments that start the server on HOST and `launch.port`."""
        raise NotImplementedError

    def build_variables(self) -> dict[str, str]:
        """Environment variables, beyond those of every engine."""
        return {}

    def render_script(self) -> str:
        """Shell commands that serve the model as `build_command` does, outside gensweep."""
        return f"exec {shlex.join(self.build_command())}"

    def connect(self, fetch: Fetch) -> dict[str, Any]:
        """Have the model loaded, and return the settings that the server reports."""
        raise NotImplementedError

    def build_call(self, request: Request) -> Call:
        """The streaming call for `request`, with every sampling field. May raise Unsupported."""
        raise NotImplementedError

    def parse_event(self, event: Json) -> Chunk:
        """The content of one stream event that is not an error."""
        raise NotImplementedError

    def split_option(self, name: str) -> list[str]:
        """The words of a string option, as a shell would split them."""
        return shlex.split(self.launch.setup.options.get(name, ""))


def _describe_invalid_option(name: str, value: Any) -> str | None:
    """What `value` should have been. An option's name has one meaning in all launchers."""
    if name == "parallel" and (type(value) is not int or value < 1):
        return "a positive integer"
    if name in ("flash_attention", "continuous_batching") and not isinstance(value, bool):
        return "true or false"
    if name in ("args", "variables"):
        if not isinstance(value, str):
            return "one string"
        try:
            words = shlex.split(value)
        except ValueError:
            return "a string whose quotes are closed"
        if name == "variables" and not all(word.find("=") > 0 for word in words):
            return "words of the form NAME=VALUE"
    return None
