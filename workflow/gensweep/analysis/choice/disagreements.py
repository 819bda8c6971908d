"""The records that tell the candidates apart."""

from gensweep.analysis.choice.candidate import Candidate
from gensweep.analysis.document import Disagreement

MAX_DISAGREEMENTS = 20
MAX_CANDIDATES = 8
MAX_CHARS = 1000


def _truncate_text(text: str) -> str:
    return text if len(text) <= MAX_CHARS else f"{text[: MAX_CHARS - 1]}…"


def find_disagreements(candidates: list[Candidate]) -> tuple[list[Disagreement], int]:
    """The records with the widest spread of scores, and how many have any spread.

    Among equal spreads, those on which the first candidate is furthest behind come first.
    """
    scored = [one for one in candidates if one.scored_outputs][:MAX_CANDIDATES]
    if len(scored) < 2:
        return [], 0
    ranked = []
    for record in scored[0].records:
        if all(record["id"] in one.scored_outputs for one in scored):
            scores = [one.scored_outputs[record["id"]][1] for one in scored]
            if spread := max(scores) - min(scores):
                ranked.append(((spread, max(scores) - scores[0]), record))
    ranked.sort(key=lambda pair: pair[0], reverse=True)
    disagreements: list[Disagreement] = [
        {
            "record": record["id"],
            "prompt": _truncate_text(record["user_text"]),
            "reference": record["reference"] and _truncate_text(record["reference"]),
            "outputs": [
                {"cell": one.index, "text": _truncate_text(text), "score": score}
                for one in scored
                for text, score in [one.scored_outputs[record["id"]]]
            ],
        }
        for _, record in ranked[:MAX_DISAGREEMENTS]
    ]
    return disagreements, len(ranked)
