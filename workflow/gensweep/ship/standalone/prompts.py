"""Encoding a caller's prompts with the code that encoded the dataset's records."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.core.records import Prompt
from gensweep.data.chat_template import ChatTemplate
from gensweep.data.encoding import Encoder
from gensweep.data.layout import SQL_TEMPLATE, detect_layout
from gensweep.data.record import Record
from gensweep.data.rows import LayoutMismatch, SkippedRecord, convert_to_row
from gensweep.data.template import Template
from gensweep.engines.base import ModelInfo
from gensweep.ship.standalone.settings import PromptSettings
from gensweep.stages.preparation.loading import load_tokenizer

# A text, a list of chat messages, or a record with the dataset's fields.
PromptInput = str | list[dict[str, Any]] | dict[str, Any]


class PromptEncoder:
    """Applies the prompt template, the system message, the chat template and truncation."""

    def __init__(self, settings: PromptSettings, directory: Path, model: ModelInfo) -> None:
        self.settings = settings
        tokenizer = load_tokenizer(directory, model)
        is_chat = bool(tokenizer.chat_template) and settings.chat_template is not False
        template = ChatTemplate(tokenizer, settings.chat_template_kwargs) if is_chat else None
        self.encoder = Encoder(tokenizer, template, settings.max_input_tokens)

    def encode_prompt(self, index: int, prompt: PromptInput) -> Prompt:
        """The prompt as the model sees it. `index` names it in errors."""
        try:
            json.dumps(prompt, ensure_ascii=False, default=str).encode()
            record = self._build_record(index, prompt)
        except UnicodeEncodeError:
            raise UserError(
                f"prompt {index + 1} has half of a surrogate pair. Remove it."
            ) from None
        except (SkippedRecord, LayoutMismatch) as error:
            raise UserError(f"prompt {index + 1}: {str(error).rstrip('.')}.") from None
        return self.encoder.encode_record(record)

    def _build_record(self, index: int, prompt: PromptInput) -> Record:
        settings = self.settings
        template, field = settings.template, settings.prompt_field
        if isinstance(prompt, list):
            prompt, template, field = {"messages": prompt}, None, "messages"
        elif isinstance(prompt, str) and settings.has_schema and not template:
            raise UserError(
                f"prompt {index + 1} is a text, but a prompt has the fields schema, "
                f"{field or 'question'}. Give an object with those keys, with --jsonl."
            )
        elif isinstance(prompt, str):
            names = list_template_fields(settings)
            if len(names) > 1:
                raise UserError(
                    f"prompt {index + 1} is a text, but the prompt template has the fields "
                    f"{', '.join(names)}. Give an object with those keys, with --jsonl."
                )
            prompt, field = {names[0] if names else "prompt": prompt}, None
        elif not isinstance(prompt, dict):
            raise UserError(
                f"prompt {index + 1} must be a text, a list of messages or an object of fields, "
                f"not {prompt!r}."
            )
        row = convert_to_row(prompt)
        names = list_template_fields(settings) if template else []
        row = settings.default_fields | row
        if missing := [name for name in names if not {name, name.split(".")[0]} & row.keys()]:
            raise UserError(f"prompt {index + 1} lacks the template's field {missing[0]!r}.")
        keys = {"field": field, "template": template, "system": settings.system}
        dataset = Dataset.model_validate(keys | {"prompts": [""], "reference": False})
        record = detect_layout(dataset, [row]).build_record(index, row)
        if settings.has_schema and not settings.template and field != "messages":
            if "schema" not in row:
                raise UserError(f"prompt {index + 1} lacks the field 'schema', with the tables.")
            turn = record.messages[-1]
            turn["content"] = SQL_TEMPLATE.format(schema=row["schema"], question=turn["content"])
        return replace(record, shorten=row.get("schema")) if settings.has_schema else record


def list_template_fields(settings: PromptSettings) -> list[str]:
    """The fields that the prompt template reads. Empty without a template."""
    return Template(settings.template).fields if settings.template else []
