"""The generated texts that the page shows: those that differ most from their counterparts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gensweep.analysis.document import Detail, Document

# MAX_OUTPUTS is shared evenly between the cells, so that the largest report can still be mailed.
MAX_OUTPUTS = 20_000
MAX_CELL_OUTPUTS = 24
MAX_CHARACTERS = 1_500


@dataclass(frozen=True)
class _Pair:
    prompt: int
    text: str
    counterpart: str | None
    is_source: bool  # the counterpart is the source model's output, not the baseline's

    @cached_property
    def prefix_length(self) -> int:
        """How many leading characters the two texts share."""
        pairs = list(zip(self.text, self.counterpart or "", strict=False))
        return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))

    @cached_property
    def difference(self) -> float:
        """The share of the longer text that follows the first difference, from 0 to 1."""
        if self.counterpart in (None, self.text):
            return 0
        # The source model stops at its own length limit, perhaps inside a character, so an
        # output that is only shorter or longer than the source's is no sign of a difference.
        texts = (self.text, self.counterpart or "")
        shorter_length = min(len(text.rstrip("\ufffd")) for text in texts)
        if self.is_source and 0 < shorter_length <= self.prefix_length:
            return 0
        return 1 - self.prefix_length / max(map(len, texts))


class TextSelector:
    """Selects each cell's outputs. `indices` numbers every distinct text, to store it once."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.indices: dict[str, int] = {}
        self.limit = max(1, min(MAX_CELL_OUTPUTS, MAX_OUTPUTS // max(1, len(document["cells"]))))

    def select_texts(self, detail: Detail) -> dict[str, Any] | None:
        """The cell's most different outputs first, with counts over all of them."""
        pairs = self._list_pairs(detail)
        if not pairs:
            return None
        compared_count = sum(pair.counterpart is not None for pair in pairs)
        pairs.sort(key=lambda pair: pair.difference, reverse=True)
        differences = [pair.difference for pair in pairs]
        return {
            "pairs": [self._encode_pair(pair, detail) for pair in pairs[: self.limit]],
            "outputCount": len(detail["outputs"]),
            "comparedCount": compared_count,
            "differingCount": sum(map(bool, differences)),
            "difference": round(sum(differences) / max(1, compared_count), 4),
        }

    def _list_pairs(self, detail: Detail) -> list[_Pair]:
        """The source model's output is greedy, so a cell that samples meets the baseline's."""
        prompts = self.document["prompt_sets"].get(detail.get("prompt_set", ""))
        if not prompts:
            return []
        baseline = (
            detail if detail["baseline"] is None else self.document["details"][detail["baseline"]]
        )
        is_comparable = (
            baseline is not detail and baseline.get("prompt_set") == detail["prompt_set"]
        )
        baseline_texts = _get_first_outputs(baseline) if is_comparable else {}
        is_greedy = _is_greedy(detail["point"])
        pairs = []
        for index, text in _get_first_outputs(detail).items():
            source = prompts[index]["source_output"] if is_greedy else None
            counterpart = baseline_texts.get(index) if source is None else source
            pairs.append(_Pair(index, text, counterpart, source is not None))
        return pairs

    def _encode_pair(self, pair: _Pair, detail: Detail) -> list[Any]:
        """In the order of `PAIR_COLUMNS` in page/texts.js."""
        prompt = self.document["prompt_sets"][detail["prompt_set"]][pair.prompt]
        verdict = "identical" if pair.text == pair.counterpart else "prefix"
        start = 0
        if pair.difference:
            verdict = "different"
            start = pair.prefix_length - MAX_CHARACTERS // 2
        return [
            pair.prompt,
            prompt["tokens"],
            verdict,
            pair.is_source,
            self._store_text(_cut_middle(prompt.get("user_text", prompt["text"]))),
            self._store_text(_cut_middle(prompt["reference"])),
            self._store_text(_cut_window(pair.text, start)),
            self._store_text(_cut_window(pair.counterpart, start)),
        ]

    def _store_text(self, text: str | None) -> int | None:
        return None if text is None else self.indices.setdefault(text, len(self.indices))


def _cut_middle(text: str | None) -> str | None:
    if text is None or len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[: MAX_CHARACTERS // 2]} […] {text[-MAX_CHARACTERS // 2 :]}"


def _cut_window(text: str | None, start: int) -> str | None:
    """MAX_CHARACTERS of `text` from `start`, with a mark at each end that was cut."""
    if text is None:
        return None
    end = max(0, start) + MAX_CHARACTERS
    return "[…] " * (start > 0) + text[max(0, start) : end] + " […]" * (len(text) > end)


def _get_first_outputs(detail: Detail) -> dict[int, str]:
    """By prompt. A prompt has several outputs under `samples_per_prompt`."""
    texts: dict[int, str] = {}
    for output in detail.get("outputs", []):
        texts.setdefault(output["prompt"], output["text"])
    return texts


def _is_greedy(point: dict[str, Any]) -> bool:
    """Whether the cell decodes as the source model did when it wrote `source_output`."""
    plain = {"num_beams": 1, "temperature": 0, "repetition_penalty": 1}
    return all(point.get(setting) in (None, value) for setting, value in plain.items())
