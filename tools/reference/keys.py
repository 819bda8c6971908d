"""The config's JSON Schema and the tables of its keys, from the config's own models."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from gensweep.config.sweep import Sweep
from tools.reference.table import render_table

TYPE_WORDS = {"string": "text", "boolean": "true, false", "array": "list", "object": "mapping"}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class _AsWritten(GenerateJsonSchema):
    """Gives defaults as a user would write them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def default_schema(self, schema: Any) -> JsonSchemaValue:
        described = super().default_schema(schema)
        default = described.pop("default", None)
        default = default[0] if isinstance(default, list) and default else default
        if default is None or isinstance(default, dict):
            return described
        return {**described, "default": default}


def build_schema() -> dict[str, Any]:
    """The JSON Schema of a config file."""
    generated = Sweep.model_json_schema(schema_generator=_AsWritten)
    del generated["properties"]["name"]["default"]  # it is the file's stem
    return {"$schema": _AsWritten.schema_dialect, **generated}


def render_schema() -> str:
    """What config.schema.json should hold."""
    return json.dumps(build_schema(), indent=2, ensure_ascii=False) + "\n"


def _list_forms(field: dict[str, Any]) -> list[dict[str, Any]]:
    if "anyOf" not in field:
        return [field]
    return [form for option in field["anyOf"] for form in _list_forms(option)]


def _describe(form: dict[str, Any]) -> str:
    if "enum" in form or "const" in form:
        return ", ".join(map(_format_literal, form.get("enum") or [form["const"]]))
    kind = form.get("type", "object")
    bounds = " and ".join(f"{sign} {form[key]:,}" for key, sign in BOUNDS.items() if key in form)
    return f"{TYPE_WORDS.get(kind, kind)} {bounds}".strip()


def _format_literal(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _format_row(key: str, field: dict[str, Any], required: bool) -> list[str]:
    forms = [form for form in _list_forms(field) if form.get("type") != "null"]
    single = [form for form in forms if form.get("type") != "array"] or forms
    values = ", ".join(map(_describe, single)) + ("; or a list" if single != forms else "")
    unset = "required" if required else "`auto`" if "`auto`" in values else ""
    default = _format_literal(field["default"]) if "default" in field else unset
    return [f"`{key}`", values, default, field["description"]]


def render_key_table(name: str) -> str:
    """The keys of the section whose model has this name."""
    whole = build_schema()
    section = {"Sweep": whole, **whole["$defs"]}[name]
    required = section.get("required", ())
    rows = (
        _format_row(key, field, key in required) for key, field in section["properties"].items()
    )
    return render_table(["Key", "Values", "Default", "Meaning"], rows)
