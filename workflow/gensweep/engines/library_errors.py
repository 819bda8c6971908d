"""Quoting a library's exception in an error message."""

MAX_MESSAGE_LENGTH = 300


def shorten_message(error: Exception) -> str:
    """A library's error message on one line."""
    return " ".join(str(error).split())[:MAX_MESSAGE_LENGTH]
