"""OpenAI `messages` and ShareGPT `conversations`, in the form that chat templates take."""

from contextlib import suppress
from typing import Any

from gensweep.data.field_names import TOOL_FIELDS
from gensweep.data.json_values import DECODER, convert_to_plain_json, format_json
from gensweep.data.rows import Row, SkippedRecord, convert_to_row, convert_to_text, get_field

Messages = list[dict[str, Any]]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    "function_call": "assistant",
}


def make_user_turn(content: str) -> Messages:
    return [{"role": "user", "content": content}]


def decode_json_cell(name: str, value: Any) -> Any:
    """A table keeps a list or an object as JSON in one cell."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return DECODER.decode(value)
    except ValueError as error:
        raise SkippedRecord(f"{name} is not valid JSON") from error


def _get_speaker(turn: Row) -> str:
    return (convert_to_text(turn.get("role") or turn.get("from")) or "").strip().lower()


def get_content(turn: Row) -> str | None:
    """A turn's text, or None if it holds anything else, such as an image."""
    content = turn.get("content", turn.get("value"))
    if not isinstance(content, list):
        return convert_to_text(content)
    parts = [
        convert_to_text(part.get("text") if isinstance(part, dict) else part) for part in content
    ]
    return None if None in parts else "\n".join(filter(None, parts))


def _parse_functions(name: str, value: Any) -> list[dict[str, Any]]:
    """Tool schemas or calls, each as `{"function": {...}}`, which older logs leave unwrapped."""
    value = convert_to_plain_json(decode_json_cell(name, value))
    entries = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            raise SkippedRecord(f"{name} is not a list of objects")
        if "function" not in item and "name" in item:
            function = {key: one for key, one in item.items() if key not in ("id", "type")}
            call_id = {"id": item["id"]} if "id" in item else {}
            item = {**call_id, "type": "function", "function": function}
        entries.append(item)
    return entries


def parse_tools(row: Row) -> list[dict[str, Any]] | None:
    """The record's function schemas. Other content, such as a list of names, is metadata."""
    for name in TOOL_FIELDS:
        value = get_field(row, name)
        if isinstance(value, str) and "{" in value:
            value = decode_json_cell(name, value)
        if isinstance(value, dict) or (isinstance(value, list) and dict in map(type, value)):
            return _parse_functions(name, value) if value else None
    return None


def _parse_tool_calls(turn: Row) -> list[dict[str, Any]]:
    is_call = _get_speaker(turn) == "function_call"
    value = get_content(turn) if is_call else turn.get("tool_calls") or turn.get("function_call")
    calls = _parse_functions("tool_calls", value) if value else []
    for call in calls:
        function = call.get("function")
        # The API holds arguments as JSON text, and templates serialize them from an object.
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            with suppress(ValueError):  # a logged call may be malformed
                arguments = DECODER.decode(function["arguments"].strip() or "{}")
                function["arguments"] = convert_to_plain_json(arguments)
    return calls


def _parse_message(turn: Row) -> dict[str, Any]:
    role, content = _ROLES.get(_get_speaker(turn)), get_content(turn)
    if role is None:
        raise SkippedRecord("a turn's role is not system, user, assistant or tool")
    message: dict[str, Any] = {"role": role, "content": content}
    if role == "assistant" and (calls := _parse_tool_calls(turn)):
        message["content"] = "" if _get_speaker(turn) == "function_call" else content or ""
        message["tool_calls"] = calls
    elif role == "tool":
        if content is None and isinstance(turn.get("content"), dict | list):
            message["content"] = format_json(turn["content"])
        for key in ("tool_call_id", "name"):
            if text := convert_to_text(turn.get(key)):
                message[key] = text
    if message["content"] is None:
        raise SkippedRecord("a turn is not text")
    return message


def _format_answer(turn: Row) -> str | None:
    """The turn's text or, if it is one tool call, the function's name and arguments as JSON."""
    try:
        message = _parse_message(turn)
    except SkippedRecord:
        return None
    calls = message.get("tool_calls", [])
    if len(calls) == 1 and not message["content"].strip():
        return format_json(calls[0].get("function", calls[0]))
    return str(message["content"])


def split_conversation(items: list[Any]) -> tuple[Messages, str | None]:
    """Everything up to the last user or tool turn, and the assistant's final answer to it."""
    turns = [convert_to_row(item) for item in items]
    roles = [_ROLES.get(_get_speaker(turn)) for turn in turns]
    if "user" not in roles:
        raise SkippedRecord("no user turn")
    end = max(index for index, role in enumerate(roles) if role in ("user", "tool")) + 1
    answers = [index for index in range(end, len(turns)) if roles[index] == "assistant"]
    messages = [_parse_message(turn) for turn in turns[:end]]
    return messages, _format_answer(turns[answers[-1]]) if answers else None
