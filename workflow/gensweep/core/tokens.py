"""Sequences of token ids."""

Tokens = list[int]


def truncate_at_eos(tokens: Tokens, eos_ids: tuple[int, ...]) -> Tokens:
    """`tokens` up to and including the first end-of-sequence id. What follows is padding."""
    end = next((index for index, token in enumerate(tokens) if token in eos_ids), len(tokens))
    return [int(token) for token in tokens[: end + 1]]
