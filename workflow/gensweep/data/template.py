"""`template:`, which builds a prompt from a record's fields."""

from string import Formatter

from gensweep.core.errors import UserError
from gensweep.data.rows import Row, SkippedRecord, convert_to_text, get_field, normalize_field_name


class Template:
    """Text with `{field}` names. Unlike `str.format`, it only ever looks fields up."""

    def __init__(self, text: str) -> None:
        advice = "Write a field as {name}, and a brace of the prompt itself as {{ or }}."
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise UserError(f"`template:` {text!r}: {error}. {advice}") from error
        if any(name == "" or spec or conversion for _, name, spec, conversion in parts):
            raise UserError(f"`template:` {text!r} has braces that name no field. {advice}")
        self._parts = [
            (literal, name and normalize_field_name(name)) for literal, name, _, _ in parts
        ]
        self.fields = list(dict.fromkeys(name for _, name in self._parts if name))
        if not self.fields:
            raise UserError(f"`template:` {text!r} names no field. {advice}")

    def fill(self, row: Row, schema: str | None) -> str:
        values = {} if schema is None else {"schema": schema}
        own = [name for name in self.fields if name not in values]
        for name in own:
            text = convert_to_text(get_field(row, name))
            if text is None:
                raise SkippedRecord(f"no text in {name}")
            values[name] = text
        if own and not any(values[name].strip() for name in own):
            raise SkippedRecord("empty prompt")
        return "".join(literal + (values[name] if name else "") for literal, name in self._parts)
