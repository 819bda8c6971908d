"""The `variants:` section."""

import ast
import os
import re
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from gensweep.config.fields import (
    Axis,
    ConfigPath,
    Count,
    InvalidKey,
    Positive,
    Section,
    allow_keywords,
    check_choice,
    convert_to_list,
    resolve_existing_path,
)
from gensweep.config.model import ModelOrSource
from gensweep.config.server import check_command, check_server_keys, check_variable_name, parse_url
from gensweep.engines import BUILT_IN, load_engine_class
from gensweep.servers import LAUNCHERS

AUTO_PRECISION = "auto"  # a server's own default, and fp32 for an engine
SPELLINGS = {
    "float32": "fp32",
    "f32": "fp32",
    "float": "fp32",
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "8bit": "int8",
    "8_bit": "int8",
    "4bit": "int4",
    "4_bit": "int4",
}
ENGINE_SPELLINGS = {
    "pytorch": "torch",
    "transformers": "torch",
    "onnx": "onnxruntime",
    "ort": "onnxruntime",
    "ct2": "ctranslate2",
    "llama.cpp": "llamacpp",
    "llama_cpp": "llamacpp",
    "llama_server": "llama-server",
    "transformers serve": "transformers-serve",
    "transformers_serve": "transformers-serve",
}


def _parse_engine(name: str, info: ValidationInfo) -> str:
    file, _, class_name = name.partition(".py:")
    if not class_name:
        name = ENGINE_SPELLINGS.get(name.lower(), name.lower())
        check_choice(name, [*BUILT_IN, *LAUNCHERS, "my_engine.py:MyEngine"], "engine")
        return name
    path = resolve_existing_path(Path(f"{file}.py"), info)
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: {error.msg}") from None
    classes = [node.name for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    check_choice(class_name, classes, f"class in {path.name}:")
    return f"{path}:{class_name}"


def _parse_precision(name: str) -> str:
    name = name.lower().replace("-", "_").removeprefix("torch.")
    return SPELLINGS.get(name, name)


def _parse_device(name: str) -> str:
    name = name.lower()
    if name == "gpu":
        raise ValueError("does not say which kind. Use 'cuda' for NVIDIA's, or 'mps' for Apple's")
    if not re.fullmatch(r"cuda:\d+", name):
        check_choice(name, ["cpu", "cuda", "cuda:1", "mps"], "device")
    return name


def _find_interpreter(name: str, info: ValidationInfo) -> str:
    # Links stay unresolved: a virtual environment's python is a link to the system's.
    path = (info.context or {}).get("directory", Path.cwd()) / Path(name).expanduser()
    found = shutil.which(path if os.sep in name else name)
    if not found:
        raise ValueError("is not a program. Name an interpreter, such as venv/bin/python")
    return os.path.normpath(found)


def _parse_speculation(value: Any) -> Any:
    if not isinstance(value, str | bool):
        return value
    word = str(value).lower()
    check_choice(word, ["none", "false", "ngram", "self", "{draft: ...}"], "kind of speculation")
    return {"ngram": {}, "self": {"draft": "self"}}.get(word)


def _check_precision(engine: str, precision: str) -> None:
    """A name that only other engines know makes an `unsupported` cell, not an error."""
    if precision == AUTO_PRECISION:
        return
    known = {name: load_engine_class(name).precisions for name in BUILT_IN}
    known |= {name: launcher.precisions for name, launcher in LAUNCHERS.items()}
    if known.get(engine) and not any(precision in names for names in known.values()):
        check_choice(precision, known[engine], "precision", "precision")


def _check_option(engine: str | None, option: str) -> None:
    """A plug-in's options are its own affair."""
    if engine is None:
        raise InvalidKey(("options",), "differ between engines; add the draft's `engine`")
    if engine in LAUNCHERS:
        check_choice(option, LAUNCHERS[engine].options, f"{engine} option", "options", option)
    elif engine in BUILT_IN:
        known = {
            **load_engine_class(engine).export_options,
            **load_engine_class(engine).run_options,
        }
        check_choice(option, known, f"{engine} option", "options", option)


EngineName = Annotated[str, AfterValidator(_parse_engine)]
Precision = Annotated[str, AfterValidator(_parse_precision)]


class Speculate(Section):
    """Speculative decoding: cheap guesses that the variant checks several at a time."""

    draft: ModelOrSource | None = Field(
        None,
        description="`self`, a key of `models`, a Hub id or a directory; none is n-gram lookup.",
    )
    engine: EngineName | None = Field(None, description="The draft's; default: the fastest.")
    precision: Precision | None = Field(None, description="The draft's; default: int4 if it can.")
    options: dict[str, Any] = Field({}, description="Options of the draft's engine.")
    max_draft: Annotated[Count, Field(le=32)] = Field(8, description="Most guesses per step.")
    ngram: bool = Field(True, description="Try n-gram lookup before the draft model.")
    assisted: bool = Field(False, description="Use transformers' own assisted generation.")

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not self.draft and (self.engine or self.precision or self.assisted or not self.ngram):
            raise ValueError("these settings describe a draft model; add `draft:`")
        if self.engine in LAUNCHERS:
            raise ValueError("a draft runs on an engine, not on a server; change `engine`")
        if self.assisted and self.engine not in (None, "torch"):
            raise ValueError("assisted generation needs the draft on torch; remove `engine`")
        for option in self.options:
            _check_option(self.engine, option)
        if self.precision:
            _check_precision(self.engine or "onnxruntime", self.precision)
        return self


Speculation = Annotated[
    Speculate | None,
    BeforeValidator(
        _parse_speculation,
        json_schema_input_type=Literal["none", "ngram", "self", False] | Speculate,
    ),
]
Threads = Annotated[Count | None, allow_keywords({"auto": None}, Count | Literal["auto"])]


class Variant(Section):
    """How a model is built and run. A list in place of a value is an axis."""

    engine: Axis[EngineName] = Field(
        description="An engine's or a server's name, or `file.py:Class`."
    )
    precision: Axis[Precision] = Field(
        ["fp32"], description="Such as fp32, bf16, int8 or int4. A server has its own default."
    )
    threads: Axis[Threads] = Field([None], description="auto: the physical cores it may use.")
    device: Axis[Annotated[str, AfterValidator(_parse_device)]] = Field(
        ["cpu"], description="cpu, cuda, cuda:N or mps."
    )
    compile: Axis[bool] = Field([False], description="Compile, with a static KV cache.")
    merge_adapter: Axis[bool] = Field(
        [True], description="false runs the model's adapter through peft, on torch."
    )
    speculate: Axis[Speculation] = Field([None], description="none, ngram, self or a mapping.")
    artifact: Axis[ConfigPath | None] = Field(
        [None], description="An earlier export to load as it is."
    )
    python: Axis[Annotated[str, AfterValidator(_find_interpreter)] | None] = Field(
        [None], description="Run the engine in this interpreter."
    )
    packages: Annotated[
        list[str], BeforeValidator(convert_to_list, json_schema_input_type=list[str] | str)
    ] = Field(
        [], description="Such as `[transformers==5.15.1]`, in an environment of its own. No axis."
    )
    options: dict[str, Axis[Any]] = Field({}, description="Settings that go to the engine.")
    models: Axis[str] | None = Field(None, description="Apply to these models only.")
    command: Axis[Annotated[str, AfterValidator(check_command)] | None] = Field(
        [None], description="For `engine: server`: starts it, given `{model}` and `{port}`."
    )
    url: Axis[Annotated[str, AfterValidator(parse_url)] | None] = Field(
        [None], description="For `engine: server`: one that is already running."
    )
    served_model: Axis[str | None] = Field(
        [None], description="The server's name for the model; default: its only one."
    )
    api: Axis[Literal["completions", "chat"] | None] = Field(
        [None], description="The server's API; default: whichever it has."
    )
    api_key_env: Annotated[str, AfterValidator(check_variable_name)] | None = Field(
        None, description="The environment variable that holds the key for `url`."
    )
    price_per_hour: Positive | None = Field(None, description="What this variant's hardware costs.")

    @model_validator(mode="before")
    @classmethod
    def _apply_server_precision(cls, data: Any) -> Any:
        names = convert_to_list(data.get("engine")) if isinstance(data, dict) else []
        has_server = any(
            ENGINE_SPELLINGS.get(one := str(name).lower(), one) in LAUNCHERS for name in names
        )
        return {"precision": AUTO_PRECISION, **data} if has_server else data

    @model_validator(mode="after")
    def _check_server_keys(self) -> Self:
        given = {key for key, value in self if value and any(convert_to_list(value))}
        check_server_keys(self.engine, given)
        for key in (
            sorted(given & {"speculate", "packages"}) if set(self.engine) & set(LAUNCHERS) else ()
        ):
            raise InvalidKey((key,), "does not apply to a server; use its `options` or `python`")
        return self

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if any(self.artifact) and len(self.engine) * len(self.precision) > 1:
            raise InvalidKey(
                ("artifact",), "holds one engine and precision; make a variant for each"
            )
        if any(self.artifact) and not all(self.merge_adapter):
            raise InvalidKey(("merge_adapter",), "does not apply to an `artifact`; remove one")
        for engine in self.engine:
            for precision in self.precision:
                _check_precision(engine, precision)
            for option in self.options:
                _check_option(engine, option)
        return self
