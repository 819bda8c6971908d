"""Measured values as short text. What was not measured is blank."""

import math
import re
from collections.abc import Callable

# All but tab and newline. A terminal would act on them, and so would `cat results.csv`.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    """`text` with control characters written out, as in `\\x1b`."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def format_number(value: float | None) -> str:
    """Three significant digits, and every digit before the point."""
    if value is None or not math.isfinite(value):
        return ""
    if value == 0:
        return "0"
    decimals = max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}" if decimals <= 6 else f"{value:.1e}"


def format_ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}×"


def format_percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def format_interval(low: float | None, high: float | None, show: Callable[[float], str]) -> str:
    return "" if low is None or high is None else f"{show(low)} to {show(high)}"


def format_count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
