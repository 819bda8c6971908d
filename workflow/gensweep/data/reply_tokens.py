"""The tokens behind a server's text, where it gives no ids."""

from functools import cache
from pathlib import Path

from tokenizers import Tokenizer

from gensweep.core.tokens import Tokens
from gensweep.data.tokenizer import load_tokenizer

MIN_CHUNKS_PER_TOKEN = 0.7


@cache
def _index_token_texts(entry: Path) -> dict[str, int]:
    """Each token's text as it reads after another token, since a first one may lose its space."""
    tokenizer = load_tokenizer(entry)
    anchor = tokenizer.encode("a", add_special_tokens=False).ids
    ids = sorted(tokenizer.get_vocab().values())  # byte tokens come first, and so lose ties
    texts = tokenizer.decode_batch([[*anchor, one] for one in ids], skip_special_tokens=False)
    start = len(tokenizer.decode(anchor))
    return {text[start:]: token for token, text in zip(ids, texts, strict=True)}


def recover_tokens(entry: Path, chunks: list[str], token_count: int | None) -> Tokens:
    """A model may write other tokens than its tokenizer would for the same text, and the judge
    would take the difference for an error. A stream's chunks mostly are the written tokens."""
    tokenizer = load_tokenizer(entry)
    if len(chunks) < MIN_CHUNKS_PER_TOKEN * (token_count or 2):
        chunks = ["".join(chunks)]
    by_text, tokens = _index_token_texts(entry), []
    for chunk in filter(None, chunks):
        is_token = chunk in by_text
        tokens += [by_text[chunk]] if is_token else _encode_continuation(tokenizer, chunk)
    return tokens


def _encode_continuation(tokenizer: Tokenizer, text: str) -> Tokens:
    """At the start of a text, SentencePiece would add a space."""
    anchor, ids = (
        tokenizer.encode(one, add_special_tokens=False).ids for one in ("\0", f"\0{text}")
    )
    if ids[: len(anchor)] == anchor:
        return list(ids[len(anchor) :])
    return list(tokenizer.encode(text, add_special_tokens=False).ids)
