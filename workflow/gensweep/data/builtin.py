"""Model-written prompts that ship with gensweep."""

from pathlib import Path

from gensweep.data.conversation import make_user_turn
from gensweep.data.record import Record

DATA = Path(__file__).with_name("builtin_text")


def load_prompts() -> list[Record]:
    """Short prompts whose kinds take turns. Their ids are negative, unlike any dataset's."""
    lines = (DATA / "prompts.txt").read_text(encoding="utf-8").splitlines()
    return [Record(-number, make_user_turn(line)) for number, line in enumerate(lines, 1)]
