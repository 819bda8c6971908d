"""Reading a tokenizer's files without importing transformers."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gensweep.core.model_files import read_json_object

VOCABULARY_FILES = (
    *("tokenizer.json", "tekken.json", "*vocab*.json", "vocab*.txt", "merges.txt"),
    *("*.model", "*.spm", "*.tiktoken", "*.tokenizer", "bpe.codes", "dict.txt", "emoji.json"),
)
TEMPLATE_FILES = ("chat_template.*", "additional_chat_templates/*.jinja")
SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
TOKENIZER_FILES = (*VOCABULARY_FILES, *TEMPLATE_FILES, *SETTINGS_FILES, "added_tokens.json")
# The files that the functions below read.
PARSED_FILES = (
    *SETTINGS_FILES,
    *("tokenizer.json", "added_tokens.json", "vocab.json", "chat_template.jinja"),
)
END_OF_TURN_TOKENS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")

Files = Mapping[str, Path]  # by relative path; an adapter's may come from two directories


def _read_optional(files: Files, name: str) -> dict[str, Any]:
    return read_json_object(files[name]) if name in files else {}


def _get_content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def find_end_token_ids(files: Files) -> list[int]:
    """The ids of the tokenizer's `eos_token`, and of the end-of-turn token of its template."""
    settings = _read_optional(files, "special_tokens_map.json")
    settings |= _read_optional(files, "tokenizer_config.json")
    template_file = files.get("chat_template.jinja")
    template = (
        template_file.read_text(encoding="utf-8", errors="replace")
        if template_file
        else json.dumps(settings.get("chat_template"))
    )
    tokens = [_get_content(settings.get(key)) for key in ("eos_token", "eot_token")]
    tokens += [token for token in END_OF_TURN_TOKENS if token in template]

    ids = _read_optional(files, "vocab.json") | _read_optional(files, "added_tokens.json")
    for token in _read_optional(files, "tokenizer.json").get("added_tokens") or ():
        ids[token["content"]] = token["id"]
    for token_id, token in (settings.get("added_tokens_decoder") or {}).items():
        ids[_get_content(token)] = int(token_id)
    return list(dict.fromkeys(ids[token] for token in tokens if token in ids))


def upgrade_special_tokens(files: Files) -> dict[str, dict[str, Any]]:
    """New content for each file that lists special tokens as transformers 4.5 did (CodeT5).

    transformers 5 cannot load `additional_special_tokens` that are objects without a `__type`.
    """
    upgraded = {}
    for name in SETTINGS_FILES:
        settings = _read_optional(files, name)
        tokens = settings.get("additional_special_tokens") or []
        has_decoder = "added_tokens_decoder" in _read_optional(files, "tokenizer_config.json")
        is_read = name == "tokenizer_config.json" or not has_decoder
        if is_read and any(isinstance(one, dict) and "__type" not in one for one in tokens):
            contents = list(map(_get_content, tokens))
            upgraded[name] = settings | {"additional_special_tokens": contents}
    return upgraded
