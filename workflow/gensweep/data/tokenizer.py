"""A model's tokenizer, as encode_prompts saves it. Loading it needs no transformers."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models

from gensweep.core.tokens import Tokens

FILE = "tokenizer.json"
# <think>, </think>, [/THINK], <|end_of_thought|>, <|END_THINKING|>, </reasoning> and the like.
THINKING_TAG = re.compile("think|thought|reasoning", re.IGNORECASE)
# What transformers' clean_up_tokenization_spaces strips of its spaces.
SPACED_PUNCTUATION = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def save_tokenizer(tokenizer: Any, continues_prompt: bool, directory: Path) -> None:
    """Write a transformers tokenizer, with a decoder for generated tokens.

    If the output `continues_prompt`, its first token keeps its leading space. SentencePiece
    decoders drop that space as the start of a text, which breaks the indentation of code.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None) or _convert_vocabulary(tokenizer)
    document = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    if decoder := document["decoder"]:
        steps = decoder.get("decoders", [decoder])
        if continues_prompt:
            steps = [
                step | {"prepend_scheme": "never"} if step["type"] == "Metaspace" else step
                for step in steps
                if step["type"] != "Strip"
            ]
        if tokenizer.clean_up_tokenization_spaces and document["model"]["type"] != "BPE":
            steps += [{"type": "Fuse"}] + [
                {"type": "Replace", "pattern": {"String": text}, "content": text.strip()}
                for text in SPACED_PUNCTUATION
            ]
        document["decoder"] = (
            steps[0] if len(steps) == 1 else {"type": "Sequence", "decoders": steps}
        )
    (directory / FILE).write_text(json.dumps(document), encoding="utf-8")


def _convert_vocabulary(tokenizer: Any) -> Tokenizer:
    """For a tokenizer written in Python, whose tokens and ids are all that can be saved."""
    vocabulary = tokenizer.get_vocab()
    byte_tokens = {chr(byte): f"<0x{byte:02X}>" for byte in range(256)}
    if vocabulary.keys() - tokenizer.get_added_vocab().keys() == byte_tokens.keys():  # ByT5
        renamed = {byte_tokens.get(token, token): index for token, index in vocabulary.items()}
        backend = Tokenizer(models.BPE(renamed, [], byte_fallback=True))
        backend.decoder = decoders.ByteFallback()
    else:
        backend = Tokenizer(models.WordLevel(vocabulary, unk_token=tokenizer.unk_token))
        backend.decoder = decoders.ByteLevel() if "Ġ" in vocabulary else decoders.Metaspace()
    backend.add_special_tokens(tokenizer.all_special_tokens)
    return backend


@cache
def load_tokenizer(entry: Path) -> Tokenizer:
    """The tokenizer in a cache entry."""
    return Tokenizer.from_file(str(entry / FILE))


@cache
def _list_hidden_ids(entry: Path) -> frozenset[int]:
    added = load_tokenizer(entry).get_added_tokens_decoder().items()
    return frozenset(
        token_id
        for token_id, token in added
        if token.special and not THINKING_TAG.search(token.content)
    )


def decode_tokens(entry: Path, tokens: Tokens) -> str:
    """The text of generated tokens, without special tokens other than thinking tags."""
    hidden_ids = _list_hidden_ids(entry)
    visible = [token for token in tokens if token not in hidden_ids]
    return str(load_tokenizer(entry).decode(visible, skip_special_tokens=False))


def has_same_vocabulary(first: Path, second: Path) -> bool:
    """Whether every ordinary token has the same id in both."""
    return first == second or bool(
        load_tokenizer(first).get_vocab(False) == load_tokenizer(second).get_vocab(False)
    )
