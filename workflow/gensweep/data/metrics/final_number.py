"""`final_number`: the number that a worked solution ends with."""

import re
from decimal import Decimal

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-[$€£]?)?"
    r"(?P<digits>\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|(?<!\d,)\d+,\d{1,2}(?!,?\d)"
    r"|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<exponent>[eE][-+]?\d{1,3}\b)?(?:/(?P<denominator>[1-9]\d*))?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_GROUP_SEPARATOR = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u00a0\u2009\u202f])(?=\d{3}\b)")
# Each captures the text that starts with the answer. In order of preference.
_MARKERS = (
    re.compile(r"####[ \t]*(\S{1,80})[ \t]*$", re.MULTILINE),  # GSM8K's; a heading has more words
    re.compile(r"\\boxed\{([^}]{1,200})"),
    re.compile(r"\banswer(?: is\b|\W{0,2}:)[\s:*\\(]{0,20}(-?[$€£]?\.?\d[^=\n]*)$", re.I | re.M),
)


def _parse_number(match: re.Match[str]) -> Decimal:
    digits = re.sub(r",(?=\d{3})", "", match["digits"]).replace(",", ".")
    number = Decimal(("-" if match["sign"] else "") + digits + (match["exponent"] or ""))
    return number / Decimal(match["denominator"]) if match["denominator"] else number


def find_final_number(text: str) -> Decimal | None:
    """The number that `text` marks as its answer, or else its last number."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("−", "-").replace("\\$", "$"))
    text = _GROUP_SEPARATOR.sub(",", text)
    for marker in _MARKERS:
        # A model may go on to a new GSM8K problem, but it corrects a box or a stated answer.
        for answer in marker.findall(text)[:: 1 if marker is _MARKERS[0] else -1]:
            if match := _NUMBER.search(answer.rpartition("=")[2]):
                return _parse_number(match)
    matches = list(_NUMBER.finditer(text))
    return _parse_number(matches[-1]) if matches else None


def score_final_number(reference: str, output: str) -> float | None:
    expected = find_final_number(reference)
    return None if expected is None else float(find_final_number(output) == expected)
