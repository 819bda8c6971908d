"""Which fields of a dataset hold the prompt and the reference, and how a row becomes a record."""

from dataclasses import dataclass
from typing import Any

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError, suggest_choice
from gensweep.data.conversation import (
    Messages,
    decode_json_cell,
    get_content,
    make_user_turn,
    parse_tools,
    split_conversation,
)
from gensweep.data.databases import Databases
from gensweep.data.field_names import LIST_FIELDS, PROMPT_FIELDS, REFERENCE_FIELDS, SYSTEM_FIELDS
from gensweep.data.formats.text import read_text
from gensweep.data.json_values import format_json
from gensweep.data.metrics.task import is_valid_reference
from gensweep.data.record import Record
from gensweep.data.rows import (
    LayoutMismatch,
    Row,
    SkippedRecord,
    convert_to_row,
    convert_to_text,
    get_field,
    normalize_field_name,
)
from gensweep.data.template import Template

_INSTRUCTION_INPUTS = ("input", "context")
SQL_TEMPLATE = "Tables:\n{schema}\n\nWrite one SQLite query that answers: {question}\nSQL:"


@dataclass(frozen=True)
class Layout:
    """How to read each row of one dataset."""

    dataset: Dataset
    template: Template | None
    content_fields: list[str]  # without a template: what the last turn is joined from, in order
    prompt_field: str  # the one of those that every record needs
    system: str | None  # the dataset's system message
    system_fields: list[str]  # where a record's own may be
    reference: str | None  # None: a conversation's final answer, or no reference
    databases: Databases
    label: str  # for the report

    def build_record(self, index: int, row: Row) -> Record:
        """Raises SkippedRecord for a row without a prompt."""
        if self.template:
            schema = self.databases.find_schema(row) if "schema" in self.template.fields else None
            messages, answer = make_user_turn(self.template.fill(row, schema)), None
        else:
            messages, answer = self._build_messages(row)
            if (schema := self.databases.find_schema(row)) is not None:
                last = messages[-1]
                last["content"] = SQL_TEMPLATE.format(schema=schema, question=last["content"])
        return Record(
            index,
            self._add_system_message(messages, row),
            self._select_reference(row, answer),
            self.databases.find_file(row),
            schema,
            None if self.template else parse_tools(row),
        )

    def _build_messages(self, row: Row) -> tuple[Messages, str | None]:
        name = self.prompt_field
        value = get_field(row, name)
        if name in LIST_FIELDS and isinstance(value, str) and value.startswith("["):
            value = decode_json_cell(name, value)
        if isinstance(value, list) and any(isinstance(turn, dict) for turn in value):
            messages, answer = split_conversation(value)
        else:
            first = value[0] if isinstance(value, list) and value and name == "turns" else value
            if (text := convert_to_text(first)) is None:
                raise SkippedRecord(f"no text in {name}")
            messages, answer = make_user_turn(text), None
        last = messages[-1]
        if last["role"] == "user":
            if not last["content"].strip():
                raise SkippedRecord("empty prompt")
            parts = (
                last["content"] if field == name else _format_context(get_field(row, field))
                for field in self.content_fields
            )
            last["content"] = "\n\n".join(part for part in parts if part.strip())
        return messages, answer

    def _add_system_message(self, messages: Messages, row: Row) -> Messages:
        """The dataset's system message replaces a record's own."""
        has_system_turn = messages[0]["role"] == "system"
        if self.system is not None:
            return [{"role": "system", "content": self.system}, *messages[has_system_turn:]]
        for name in () if has_system_turn else self.system_fields:
            if name in row and (text := convert_to_text(get_field(row, name))) and text.strip():
                return [{"role": "system", "content": text}, *messages]
        return messages

    def _select_reference(self, row: Row, final_answer: str | None) -> str | None:
        if self.dataset.reference is False:
            return None
        text = final_answer
        if self.reference:
            text = _format_reference(get_field(row, self.reference), self.dataset)
        return text if text and is_valid_reference(self.dataset.metric, text) else None


def _format_context(value: Any) -> str:
    """Retrieved passages come as a list, and structured data as an object."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return format_json(value) if isinstance(value, list | dict) else convert_to_text(value) or ""


def _format_reference(value: Any, dataset: Dataset) -> str | None:
    """For a metric of text, a list gives its first item: in MT-Bench, the first turn's answer."""
    first = value[0] if isinstance(value, list) and value else value
    takes_json = dataset.metric == "json_match" or dataset.metric_file is not None
    if isinstance(value, list) and isinstance(first, dict):
        turn = convert_to_row(first)
        if not takes_json or turn.get("role") == "assistant":
            return get_content(turn)
    if takes_json and isinstance(value, list | dict):
        return format_json(value)
    return convert_to_text(first)


def list_requested_fields(dataset: Dataset) -> set[str]:
    """The names by which a table's header, or a record among other JSON, is recognized."""
    if dataset.template:
        return set(Template(dataset.template).fields)
    return {normalize_field_name(dataset.field)} if dataset.field else set(PROMPT_FIELDS)


def _list_field_names(head: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in head for name in row))


def _has_values(head: list[Row], name: str) -> bool:
    return any(get_field(row, name) not in (None, "") for row in head)


def _require_field(head: list[Row], name: str, key: str) -> str:
    if name not in _list_field_names(head) and not _has_values(head, name):
        raise LayoutMismatch(
            f"`{key}:` names {name!r}, which the first {len(head)} records do not have. "
            + suggest_choice(name, _list_field_names(head))
        )
    return name


def _guess_prompt_field(head: list[Row]) -> str:
    present = [name for name in PROMPT_FIELDS if name in _list_field_names(head)]
    candidates = [name for name in present if _has_values(head, name)] or present
    if "instruction" in candidates:
        candidates = [name for name in candidates if name not in _INSTRUCTION_INPUTS]
    if len(candidates) > 1:
        raise LayoutMismatch(
            f"several fields could be the prompt: {', '.join(candidates)}. "
            "Choose one with `field:`, or combine them with `template:`."
        )
    if not candidates:
        raise LayoutMismatch(
            f"no field has a usual name for a prompt, such as prompt or question. The fields "
            f"are: {', '.join(_list_field_names(head)[:40]) or 'none'}. Choose one with `field:`, "
            "or in a .json file name the list of records with `records:`."
        )
    return candidates[0]


def _find_prompt_field(dataset: Dataset, head: list[Row]) -> str:
    if dataset.field:
        return _require_field(head, normalize_field_name(dataset.field), "field")
    return _guess_prompt_field(head)


def _list_content_fields(prompt_field: str) -> list[str]:
    if prompt_field == "instruction":
        return [prompt_field, *_INSTRUCTION_INPUTS]
    if prompt_field in ("context", *LIST_FIELDS) or prompt_field.startswith("context."):
        return [prompt_field]
    return ["context", prompt_field]


def _read_system_message(dataset: Dataset) -> str | None:
    if dataset.system_file is None:
        return dataset.system
    if not (text := read_text(dataset.system_file, str(dataset.system_file)).strip()):
        raise UserError(f"{dataset.system_file} is empty. Fill it, or remove `system_file:`.")
    return text


def _find_reference_field(dataset: Dataset, head: list[Row], in_prompt: list[str]) -> str | None:
    if dataset.reference:
        return _require_field(head, normalize_field_name(dataset.reference), "reference")
    if dataset.reference is False or set(in_prompt) & set(LIST_FIELDS) - {"turns"}:
        return None
    preferred: tuple[str, ...] = ("query", "sql") if dataset.schemas or dataset.databases else ()
    if dataset.metric == "label":
        preferred = ("label", "category", "class")
    for name in (*preferred, *REFERENCE_FIELDS):
        references = (_format_reference(get_field(row, name), dataset) for row in head)
        if name not in in_prompt and any(references):
            return name
    return None


def detect_layout(dataset: Dataset, head: list[Row]) -> Layout:
    """The layout that the dataset's settings and its first rows imply."""
    if not head:
        raise LayoutMismatch("it holds no records.")
    databases = Databases(dataset)
    template = Template(dataset.template) if dataset.template else None
    prompt_field = "" if template else _find_prompt_field(dataset, head)
    for name in template.fields if template else ():
        if name != "schema" or not databases.have_schemas:
            _require_field(head, name, "template")
    if template and databases.have_schemas and "schema" not in template.fields:
        raise LayoutMismatch(
            "`schemas:` is set, but `template:` has no {schema}. Add it or remove one."
        )
    reference = _find_reference_field(
        dataset, head, template.fields if template else [prompt_field]
    )
    system = _read_system_message(dataset)
    if template:
        label = f"template of {', '.join(template.fields)}"
        return Layout(dataset, template, [], "", system, [], reference, databases, label)
    content_fields = [
        name
        for name in _list_content_fields(prompt_field)
        if name == prompt_field or name != reference
    ]
    system_fields = [
        name for name in SYSTEM_FIELDS if system is None and name not in (prompt_field, reference)
    ]
    present = {prompt_field, *_list_field_names(head)}
    shown = [name for name in system_fields + content_fields if name in present]
    label = " + ".join(shown + ["schema"] * databases.have_schemas)
    return Layout(
        dataset,
        None,
        content_fields,
        prompt_field,
        system,
        system_fields,
        reference,
        databases,
        label,
    )
