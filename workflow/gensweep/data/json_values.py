"""JSON values in records. Numbers keep their spelling, so that 2.50 is not scored as 2.5."""

import json
from typing import Any

MAX_DEPTH = 100


class JsonNumber(str):
    """A JSON number, as it was written."""


DECODER = json.JSONDecoder(parse_float=JsonNumber, parse_int=JsonNumber, strict=False)


def convert_to_plain_json(value: Any, depth: int = 0) -> Any:
    """`value` with only JSON's own types. Raises RecursionError past MAX_DEPTH levels."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {key: convert_to_plain_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_to_plain_json(item, depth + 1) for item in value]
    if isinstance(value, JsonNumber):
        return int(value) if value.lstrip("-").isdigit() and len(value) < 100 else float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def format_json(value: Any) -> str:
    return json.dumps(convert_to_plain_json(value), ensure_ascii=False)
