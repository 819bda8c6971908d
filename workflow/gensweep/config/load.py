"""Reading a config file. Every error names the file, the line, the key and the fix."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gensweep.config.fields import PATH_HINT, InvalidKey
from gensweep.config.sweep import Sweep
from gensweep.core.errors import UserError, suggest_choice

MAX_BYTES = 5_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 20
SECRET_KEY = re.compile(
    r"(?i)^url$|^command$|key|token$|secret|password|auth"
)  # an error hides its value
FREE_FORM = {
    "options",
    "overrides",
    "chat_template_kwargs",
}  # no schema gives these a type, so YAML has to
Keys = tuple[str | int, ...]


class _Reader:
    """Turns YAML nodes into data, leaving scalars as text for the schema to type.

    That keeps a prompt `007` or a key `no` as written, and makes `1e-3` a number.
    """

    def __init__(self, file: Path) -> None:
        self.file = file
        self.lines: dict[Keys, int] = {}
        self.values = 0
        self.characters = 0

    def read(self, node: yaml.Node, keys: Keys = ()) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or len(keys) > MAX_DEPTH:
            raise _create_size_error(self.file)
        self.lines.setdefault(keys, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*keys, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, keys)
        self._count_characters(node.value)
        if node.tag.endswith(":null"):
            return None
        is_free_form = not getattr(node, "style", None) and FREE_FORM.intersection(keys[2:])
        return _parse_scalar(node) if is_free_form else node.value

    def _count_characters(self, text: str) -> None:
        self.characters += len(text)
        if self.characters > MAX_BYTES:
            raise UserError(
                f"{self.file} is over {MAX_BYTES:,} characters once its aliases are expanded. "
                "Move prompts to their own file."
            )

    def _read_mapping(self, node: yaml.MappingNode, keys: Keys) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            if not isinstance(key, str):
                raise UserError(f"{self.file}, line {line}: put text with braces in quotes.")
            self._count_characters(key)
            if key in own:
                first = self.lines[(*keys, key)]
                raise UserError(
                    f"{self.file}, line {line}: {key!r} is also set on line {first}. Keep one."
                )
            self.lines[(*keys, key)] = line
            value = self.read(value_node, (*keys, key))
            parents = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(parent, dict) for parent in parents):
                for parent in parents:
                    merged = {**parent, **merged}
            else:
                own[key] = value
        return {**merged, **own}


def _parse_scalar(node: yaml.Node) -> Any:
    """A number or a boolean where the text is one, and otherwise the text."""
    with suppress(ValueError, yaml.YAMLError):
        if re.fullmatch(r"[-+]?[\d.]+[eE][-+]?\d+", node.value):
            return float(node.value)
        if node.tag.endswith((":int", ":float", ":bool")):
            return yaml.safe_load(node.value)
    return node.value


def _create_size_error(file: Path) -> UserError:
    return UserError(
        f"{file} holds over {MAX_VALUES:,} values, or nests too deeply (over {MAX_DEPTH} levels). "
        "Move prompts to their own file."
    )


def _check_size(file: Path, text: bytes) -> None:
    """Counts with libyaml, many times faster than the parser that gives the better messages."""
    node_count = depth = 0
    with suppress(yaml.YAMLError):
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            node_count += isinstance(event, yaml.NodeEvent)
            if node_count > MAX_VALUES or depth > MAX_DEPTH + 1:
                raise _create_size_error(file)


def load_config(file: Path) -> Sweep:
    """The validated config in `file`."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"{file} is over {MAX_BYTES:,} bytes. Move prompts to their own file.")
        text = file.read_bytes()
        _check_size(file, text)
        node = yaml.compose(text, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}. `gensweep init` writes a config.") from None
    except yaml.MarkedYAMLError as error:
        raise UserError(f"{file}, {_describe_syntax_error(error, text)}") from None
    except yaml.YAMLError:
        raise UserError(
            f"{file} is not UTF-8 text, or holds control characters. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise UserError(f"{file} nests too deeply; the limit is {MAX_DEPTH} levels.") from None
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{file} needs `models`, `variants` and `workloads`. See `gensweep init`.")
    reader = _Reader(file)
    # A section whose lines are all commented out has its defaults: `quality:` is not `false`.
    data = {key: value for key, value in reader.read(node).items() if value is not None}
    data.setdefault("name", file.stem)
    return validate_config(data, file.resolve().parent, str(file), reader.lines)


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: bytes) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    fix = "Check quotes and indents."
    if "\\t" in str(error.problem):
        fix = "Indent with spaces."
    elif "\N{NO-BREAK SPACE}".encode() in b"".join(text.splitlines()[:line]):
        fix = "The file has no-break spaces, as text from a web page may; use plain ones."
    elif "escape" in str(error.problem):
        fix = "Put text with backslashes in single quotes."
    elif error.context_mark and error.context_mark.line + 1 < line:
        fix = f"Check quotes, brackets and indents from line {error.context_mark.line + 1} on."
    return f"line {line}: not YAML: {error.problem}. {fix}"


def validate_config(
    data: dict[str, Any], directory: Path, origin: str, lines: dict[Keys, int] | None = None
) -> Sweep:
    """The config in `data`, whose paths start at `directory`. `origin` opens each error."""
    variants = data.get("variants")
    if isinstance(variants, str) and variants.lower() == "auto":
        from gensweep.config.candidates import BASELINE, list_auto_variants

        placeholder = {"variants": {BASELINE: {"engine": "torch"}}}
        config = validate_config(data | placeholder, directory, origin, lines)
        data = data | {"variants": list_auto_variants(config)}
    try:
        return Sweep.model_validate(data, context={"directory": directory})
    except ValidationError as error:
        messages = [
            _format_error(fault, data, origin, lines or {}) for fault in error.errors()[:10]
        ]
        raise UserError("\n".join(dict.fromkeys(messages))) from None


def validate_flags(data: dict[str, Any], flags: dict[str, str]) -> Sweep:
    """A config made from a command's flags. `flags` names those that are not spelt as their key."""
    try:
        return Sweep.model_validate(data, context={"directory": Path.cwd()})
    except ValidationError as error:
        fault = error.errors()[0]
        keys, value = _locate_error(fault, data)
        key = next(key for key in reversed(keys) if isinstance(key, str))
        message = _describe_error(fault).replace(PATH_HINT, "")
        flag = flags.get(key, key).replace("_", "-")
        raise UserError(f"--{flag} {value}: {_add_period(message)}") from None


def _locate_error(fault: ErrorDetails, data: Any) -> tuple[Keys, Any]:
    """The keys that lead to a fault, and the value there."""
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, InvalidKey) and cause.path:
        keys = (*fault["loc"], *cause.path)
        return keys, _get_value_at(data, keys)
    return fault["loc"], fault["input"]


def _format_error(fault: ErrorDetails, data: Any, origin: str, lines: dict[Keys, int]) -> str:
    keys, value = _locate_error(fault, data)
    line = next((lines[keys[:end]] for end in range(len(keys), 0, -1) if keys[:end] in lines), None)
    where = f"{origin}, line {line}" if line else origin
    name = ".".join(key for key in keys if isinstance(key, str))
    is_shown = isinstance(value, str | int | float | list) and not SECRET_KEY.search(
        name.rpartition(".")[2]
    )
    shown = f" = {value!r}" if is_shown else ""
    return f"{where}: {name}{shown[:120]}: {_add_period(_describe_error(fault))}"


def _add_period(message: str) -> str:
    return message if message.endswith("?") else f"{message.rstrip('. ')}."


def _get_value_at(data: Any, keys: Keys) -> Any:
    """The value at `keys`, whose positions also count an axis's single value as a list."""
    for key in keys:
        if isinstance(data, dict) and isinstance(key, str):
            data = data.get(key)
        elif isinstance(data, list) and isinstance(key, int):
            data = data[key]
    return data


def _describe_error(fault: ErrorDetails) -> str:
    context, value, kind = fault.get("ctx", {}), fault["input"], fault["type"]
    if "error" in context:
        return str(context["error"])
    if kind == "missing":
        return "is missing; add it"
    if value is None or value == []:
        return "has no value; give it one, or remove it"
    if kind == "literal_error":
        return suggest_choice(value, re.findall(r"'(.*?)'", context["expected"]))
    if kind in ("model_type", "dict_type"):
        return "should be a mapping of `key: value`"
    if kind == "bool_parsing":
        return "should be true or false"
    message = re.sub(r"^(Input|Dictionary|List|Value) |, unable to .*| after .*", "", fault["msg"])
    if kind.endswith("_parsing") and "," in value:
        return f"{message}. Write numbers as 1024 or 0.8, and a list in brackets"
    if kind == "string_type" and isinstance(value, dict):
        return f"{message}. Put text with colons or braces in quotes"
    return message
