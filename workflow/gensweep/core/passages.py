"""Model-written running text, for prompts of exact length and for calibration."""

from collections.abc import Iterator
from pathlib import Path

DATA = Path(__file__).with_name("text")


def iterate_passages() -> Iterator[str]:
    """Text that does not repeat, since filler would flatter speculative decoding.

    Paragraphs of prose come first. Python's reference manual follows for very long prompts, so
    that part varies with the version of Python.
    """
    yield from (DATA / "passages.txt").read_text(encoding="utf-8").strip().split("\n\n")

    from pydoc_data.topics import topics

    yield from dict.fromkeys(topics[key] for key in sorted(topics))
