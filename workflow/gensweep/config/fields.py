"""Field types that the config's sections share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    model_validator,
)
from pydantic.json_schema import JsonSchemaValue

from gensweep.core.errors import suggest_choice

T = TypeVar("T")
MAX_SIBLINGS = 2000
PATH_HINT = " (paths start at the config's directory)"


class InvalidKey(ValueError):
    """A fault at one key of the mapping that is being validated."""

    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(message)
        self.path = path


def check_choice(value: object, choices: Iterable[str], what: str, *path: str | int) -> None:
    """Raise unless `value` is among `choices`."""
    if value not in list(choices):
        hint = " A list goes in brackets." if "," in str(value) else ""
        raise InvalidKey(path, f"unknown {what} {value!r}.{hint} {suggest_choice(value, choices)}")


class Section(BaseModel):
    """A mapping in the config. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            check_choice(key, cls.model_fields, "key", key)
        return data


def resolve_config_path(path: str | Path, info: ValidationInfo) -> Path:
    """`path` as an absolute path, where a relative one starts at the config file's directory."""
    directory: Path = (info.context or {}).get("directory", Path.cwd())
    return (directory / Path(path).expanduser()).resolve()


def resolve_existing_path(path: Path, info: ValidationInfo) -> Path:
    """The absolute path, or an error that names its likeliest neighbour."""
    path = resolve_config_path(path, info)
    if info.context and not path.exists():
        siblings = [sibling.name for sibling in islice(path.parent.glob("*"), MAX_SIBLINGS)]
        near = get_close_matches(path.name, siblings, n=1, cutoff=0.7)
        hint = f"Did you mean {near[0]!r}?" if near else ""
        raise ValueError(f"{path} does not exist{PATH_HINT}. {hint}")
    return path


def allow_keywords(meanings: dict[str, Any], written_as: Any) -> BeforeValidator:
    """Lets words such as `auto` stand for values. `written_as` is the type that editors see."""

    def translate(value: Any) -> Any:
        word = str(value).lower() if isinstance(value, str | bool) else None
        return meanings.get(word, value) if word else value

    return BeforeValidator(translate, json_schema_input_type=written_as)


def resolve_source(source: str, info: ValidationInfo) -> str:
    """An absolute path where `source` is a directory, and otherwise a well-formed Hub id."""
    path = resolve_config_path(source, info)
    if path.is_file():
        raise ValueError("is a file. Name the model's directory; a .gguf goes under `artifact:`")
    if path.is_dir() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII):
        return str(resolve_existing_path(path, info))
    return source


def convert_to_list(value: Any) -> Any:
    """A single value as a list of one."""
    return value if isinstance(value, list) else [value]


def _check_distinct(values: list[Any]) -> list[Any]:
    seen = set()
    for value in values:
        if repr(value) in seen:  # values may be unhashable
            raise ValueError(f"lists {value} twice; keep one")
        seen.add(repr(value))
    return values


class _OneOrMany:
    """Tells editors that an axis also takes a single value."""

    @staticmethod
    def __get_pydantic_json_schema__(schema: Any, handler: Any) -> JsonSchemaValue:
        many = handler(schema)
        return {"anyOf": [many["items"], many]}


Count = Annotated[int, Field(gt=0)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
ConfigPath = Annotated[Path, AfterValidator(resolve_existing_path)]
Source = Annotated[str, AfterValidator(resolve_source)]
Axis = Annotated[
    list[T],
    Field(min_length=1),
    BeforeValidator(convert_to_list),
    AfterValidator(_check_distinct),
    _OneOrMany,
]
