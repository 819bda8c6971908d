"""`label`: the class that an output names, among those of the dataset."""

import re
from functools import lru_cache

_LETTER = r"[^\W\u2e80-\ud7ff]"  # CJK text has no spaces, so its characters end a word
_SEPARATOR = re.compile(r"(?:[^\S\n]|_|(?<=\w)-(?=\w))+")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s")
_NEGATION = re.compile(r"(?:\bnot|\bnon|n['\u2019]t) (?:an? )?\W?\Z", re.IGNORECASE)
_ONE_LETTER_WORD = re.compile(r"(?:^A|I) (?!(?:is|or|and|because)\b)[a-z]")  # "A good one"
# What follows a leading label when the rest is an explanation, and not a list of labels.
_EXPLANATION = re.compile(r"\W{0,4}[,:;(\u2013\u2014-]\W*+(?:\w++\W++){2}|\W*+(?:because|since)\b")
_PUNCTUATION = " \n.!\"'`*"


def _normalize_separators(text: str) -> str:
    return _SEPARATOR.sub(" ", text).strip()


def _normalize_label(text: str) -> str:
    return (_normalize_separators(text).strip(_PUNCTUATION) or text.strip()).casefold()


@lru_cache(maxsize=8)
def _compile_labels(labels: tuple[str, ...]) -> re.Pattern[str]:
    """Longer labels go first. A one-letter label matches in upper case only: `A` is not `a`."""
    names = sorted(set(map(_normalize_label, labels)), key=lambda name: (-len(name), name))
    options = "|".join(
        re.escape(name.upper()) if len(name) == 1 else f"(?i:{re.escape(name)})" for name in names
    )
    start = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))(?<!\d\.)"
    end = rf"(?:(?!{_LETTER})|(?<!{_LETTER}))(?!\.\d)"
    return re.compile(f"{start}(?:{options}){end}")


def _find_label(output: str, labels: tuple[str, ...]) -> str | None:
    """The label of the first sentence that names any; None if it names several."""
    pattern = _compile_labels(labels)
    for sentence in _SENTENCE_END.split(_normalize_separators(output).replace("ß", "ss")):
        matches = [
            match
            for match in pattern.finditer(sentence)
            if not _NEGATION.search(sentence[max(0, match.start() - 12) : match.start()])
            and not _ONE_LETTER_WORD.match(sentence, match.start())
        ]
        if not matches:
            continue
        first = matches[0]
        other = next((one for one in matches if one[0].casefold() != first[0].casefold()), None)
        if other is None or _EXPLANATION.match(sentence, first.end(), other.start()):
            return first[0]
        return None
    return None


def score_label(reference: str, output: str, labels: list[str]) -> float:
    expected = _normalize_label(reference)
    if _normalize_label(output) == expected:
        return 1.0
    label = _find_label(output, tuple(labels or [reference]))
    return float(label is not None and label.casefold() == expected)
