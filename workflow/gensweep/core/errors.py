"""The errors that reach users as a message, with no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Bad input. The message names the file, the key or line, and the fix."""


class Unsupported(Exception):
    """An engine cannot do what a cell asks. The message is the cell's `reason`."""


class EngineFailure(Exception):
    """An engine crashed, hung or misbehaved. It fails the cells concerned, not the sweep."""


def suggest_choice(value: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice, and then all of them."""
    names = list(choices)
    near = get_close_matches(str(value).lower(), names, n=1, cutoff=0.5)
    guess = f"Did you mean {near[0]!r}? " if near else ""
    return f"{guess}Valid choices: {', '.join(names) or 'none'}."
