"""How much a timing moves from one process to the next when nothing has changed."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from scipy import special

from gensweep.analysis.document import Document

# From the most trustworthy to the least.
SOURCES = OWN, BORROWED, SURVEY = (
    "confirm rounds",
    "other cells' confirm rounds",
    "survey interval",
)


@dataclass(frozen=True)
class Noise:
    """The variance of the logarithm of one process's figure."""

    variance: float
    degrees_of_freedom: float
    source: str


def estimate_cell_noise(document: Document, column: str) -> dict[str, Noise]:
    """The noise of a timing column, for each cell that has any estimate of it."""
    rounds = (
        _list_round_rates(document)
        if column == "tokens_per_s"
        else _list_round_medians(document, column)
    )
    own = {
        cell_id: Noise(statistics.variance(map(math.log, values)), len(values) - 1, OWN)
        for cell_id, values in rounds.items()
        if len(values) > 1 and min(values) > 0
    }
    borrowed = _pool_noise(list(own.values()))
    noises = {}
    for cell in document["cells"]:
        between = own.get(cell["cell_id"], borrowed)
        survey = _estimate_survey_noise(cell)
        if between and survey and survey.variance > between.variance:
            # A figure is never surer than its own interval says.
            between = Noise(survey.variance, between.degrees_of_freedom, between.source)
        if noise := between or survey:
            noises[cell["cell_id"]] = noise
    return noises


def estimate_ratio_interval(ratio: float, old: Noise, new: Noise) -> tuple[float, float]:
    """Welch's 95% interval for the ratio of two figures, each from one process."""
    variance = old.variance + new.variance
    uncertainty = sum(noise.variance**2 / noise.degrees_of_freedom for noise in (old, new))
    degrees_of_freedom = variance**2 / uncertainty if uncertainty else math.inf
    factor = math.exp(special.stdtrit(degrees_of_freedom, 0.975) * math.sqrt(variance))
    return ratio / factor, ratio * factor


def _list_round_rates(document: Document) -> dict[str, list[float]]:
    return {d["cell_id"]: d.get("confirm_tokens_per_s", []) for d in document["details"]}


def _list_round_medians(document: Document, column: str) -> dict[str, list[float]]:
    """By confirm round, the median of a column of samples.csv ÷ the survey's on the same batch.

    Rounds take different batches, whose differences are no noise. Under load they take the same.
    """
    survey: dict[tuple[str, int], list[float]] = defaultdict(list)
    rounds: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    keys = ("cell_id", "phase", "round", "batch", "load", column)
    rows = list(zip_longest(*(document["samples"].get(key, []) for key in keys)))
    for cell_id, phase, _, batch, load, milliseconds in rows:
        if phase == "timed" and milliseconds and not load:
            survey[cell_id, batch].append(milliseconds)
    medians = {key: statistics.median(values) for key, values in survey.items()}
    for cell_id, phase, round_number, batch, _, milliseconds in rows:
        if phase == "confirm" and milliseconds is not None:
            rounds[cell_id][round_number].append(milliseconds / medians.get((cell_id, batch), 1))
    return {key: list(map(statistics.median, one.values())) for key, one in rounds.items()}


def _pool_noise(noises: list[Noise]) -> Noise | None:
    if not noises:
        return None
    weights = [noise.degrees_of_freedom for noise in noises]
    variance = statistics.fmean([noise.variance for noise in noises], weights)
    return Noise(variance, sum(weights), BORROWED)


def _estimate_survey_noise(cell: dict[str, Any]) -> Noise | None:
    """From the interval of tokens/s, which saw one process and so is too narrow."""
    high, rate = cell.get("tokens_per_s_high"), cell.get("tokens_per_s")
    if not high or not rate:
        return None
    return Noise((math.log(high / rate) / special.ndtri(0.975)) ** 2, math.inf, SURVEY)
