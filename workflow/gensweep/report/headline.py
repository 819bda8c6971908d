"""One answer for the whole sweep: the workload points grouped by their winner."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from gensweep.analysis.document import Answer, Choice, Document
from gensweep.core.formatting import format_count
from gensweep.report.figures import USER_METRICS, Metric, list_outcomes, select_metrics
from gensweep.report.summary import format_model_name

# The first screen has room for this many winners, points of one winner, and listed names.
MAX_WINNERS = 6
MAX_POINTS = 5
MAX_NAMES = 3
_AXIS_START = re.compile(r" (?=\w+=)")


@dataclass(frozen=True)
class Point:
    """The answer at one workload point."""

    workload: str  # its label
    model: str | None  # None where the answer is over all models
    group: str  # the `Answer.group` that has the evidence
    sentence: str
    cell: int | None = None  # the winner's index in `cells`
    winner: str | None = None  # its name, which is the same at every point that it wins
    batch_size: int | None = None  # the winner's, unless it can only be 1 or is in the label
    tied: tuple[str, ...] = ()  # the names that the measurements cannot tell from the winner
    is_capacity: bool = False  # the winner's load came from a search
    settled: bool = True

    @property
    def coordinates(self) -> list[str]:
        """The workload's name, then `axis=value` for each axis that varies."""
        return _AXIS_START.split(self.workload)

    @property
    def remarks(self) -> list[str]:
        """What a reader must know beside the winner's figures."""
        remarks = [f"batch size {self.batch_size}"] if self.batch_size else []
        if self.is_capacity:
            remarks.append("capacity: the most load within your limits")
        if self.tied:
            remarks.append(f"tied with {_join_names(self.tied, 'and')}")
        return remarks if self.settled else [*remarks, "unsettled"]


@dataclass(frozen=True)
class Winner:
    """The points that share a winner or, if `name` is None, that have no answer."""

    name: str | None
    scope: str  # its points, in words
    points: list[Point]

    @property
    def shown_points(self) -> list[Point]:
        """Those that the first screen has room for."""
        return self.points[:MAX_POINTS]


@dataclass(frozen=True)
class Headline:
    """What the page, the Markdown summary and the terminal all give as the answer."""

    sentence: str
    winners: list[Winner]  # at most MAX_WINNERS
    notes: list[str]  # why models were not compared, and where along an axis the winner changes
    shown_cells: list[int]  # the index of each winning cell of the winners' `shown_points`
    metrics: list[Metric]  # those of the user's that these cells have
    omitted_point_count: int


def build_headline(document: Document) -> Headline:
    """From `choices`; from each model's `answers` where models cannot be compared."""
    points, notes = _list_points(document)
    points_by_model = _group_by(points, lambda point: point.model)
    is_split = len(points_by_model) > 1
    sentences, winners = [], []
    changes: list[str] = []
    for model, model_points in points_by_model.items():
        model_winners = _group_winners(model_points)
        sentences.append(_describe_winners(model_winners, model if is_split else None))
        winners += model_winners
        changes += _list_changes(model_points)
    sentences = _limit_lines(sentences, MAX_NAMES, "See below for {} more.")
    if is_split:
        workloads = dict.fromkeys(point.coordinates[0] for point in points if point.model)
        unit = "run and model" if "runs" in document else "model"
        opening = f"For {_join_names(list(workloads), 'and')}, each {unit} has its own answer."
        sentences.insert(int(None in points_by_model), opening)
    if len(points) == 1 and (index := points[0].cell) is not None:
        outcomes = list_outcomes(document["cells"][index], points[0].is_capacity)
        sentences.append(f"It {_join_names(outcomes, 'and')}.")
    notes += _limit_lines(changes, MAX_POINTS, "Other changes of winner: {}.")
    winners = winners[:MAX_WINNERS]
    shown_points = [point for winner in winners for point in winner.shown_points]
    shown_cells = [point.cell for point in shown_points if point.cell is not None]
    metrics = select_metrics(USER_METRICS, [document["cells"][index] for index in shown_cells])
    omitted_count = len(points) - len(shown_points)
    return Headline(" ".join(sentences), winners, notes, shown_cells, metrics, omitted_count)


def tabulate_headline(headline: Headline, document: Document) -> tuple[list[str], list[list[str]]]:
    """A header, and a row of plain text for each shown point that has a winner."""
    header = ["Use", "For", *(metric.title for metric in headline.metrics)]
    rows = [
        [
            point.winner,
            "; ".join([point.workload, *point.remarks]),
            *(metric.get_value(document["cells"][point.cell]) for metric in headline.metrics),
        ]
        for winner in headline.winners
        for point in winner.shown_points
        if point.winner and point.cell is not None
    ]
    return header, rows


def list_choice_reasons(document: Document) -> list[Choice]:
    """Each choice, without the words that the answer of its only model has too."""
    answers = {answer["group"]: answer for answer in document["answers"]}
    choices = []
    for choice in document.get("choices", []):
        if len(choice["groups"]) == 1:
            known = answers[choice["groups"][0]]["notes"]
            notes = [note for note in choice["notes"] if note not in known]
            choice = {**choice, "sentence": "", "notes": notes, "rivals": []}
        choices.append(choice)
    return choices


def list_cell_names(document: Document) -> list[str]:
    """Each cell's variant, with its model and its hardware where the sweep has several."""
    cells = document["cells"]
    has_models = len({cell["model"] for cell in cells}) > 1
    # In merged results, each variant's label already names its run.
    has_machines = "runs" not in document and len({c["hardware"] for c in cells} - {None}) > 1
    return [
        (f"{cell['model']} with " if has_models else "")
        + cell["variant_label"]
        + (f" on {cell['hardware']}" if has_machines and cell["hardware"] else "")
        for cell in cells
    ]


def _join_names(names: Sequence[str], conjunction: str) -> str:
    """The first MAX_NAMES of `names` as a phrase, with a count of the rest."""
    if len(names) > MAX_NAMES + 1:
        names = [*names[:MAX_NAMES], f"{len(names) - MAX_NAMES:,} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _limit_lines(lines: list[str], limit: int, template: str) -> list[str]:
    """The first `limit` of `lines`, then `template` with the count of the rest."""
    return lines[:limit] + [template.format(len(lines) - limit)] * (len(lines) > limit)


def _group_by[T, K: Hashable](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return groups


def _list_points(document: Document) -> tuple[list[Point], list[str]]:
    """The points, and why some have no answer over all models."""
    cells, details, names = document["cells"], document["details"], list_cell_names(document)
    answers = {answer["group"]: answer for answer in document["answers"]}
    members = _group_by(range(len(cells)), lambda index: details[index]["group"])

    def build_point(source: Answer | Choice, model: str | None, group: str, settled: bool) -> Point:
        index = source["cell"]
        if index is None:
            return Point(source["workload"], model, group, source["sentence"])
        group = details[index]["group"]
        rivals = [*source.get("rivals", []), *answers[group].get("rivals", [])]
        tied = dict.fromkeys(names[one["cell"]] for one in rivals if one["outcome"] == "tied")
        batch_sizes = {cells[member]["batch_size"] for member in members[group]}
        is_batch_stated = batch_sizes == {1} or " batch_size=" in source["workload"]
        loads = [details[index]["point"].get(key) for key in ("concurrency", "request_rate")]
        return Point(
            workload=source["workload"],
            model=model,
            group=group,
            cell=index,
            winner=names[index],
            batch_size=None if is_batch_stated else cells[index]["batch_size"],
            tied=tuple(name for name in tied if name != names[index]),
            is_capacity="search" in loads,
            settled=settled,
            sentence=source["sentence"],
        )

    points, notes = [], []
    undecided = dict(answers)
    for choice in document.get("choices", []):
        if choice["cell"] is None and choice["candidates"]:  # for lack of a metric or a price
            notes.append(choice["sentence"])
            continue
        points.append(build_point(choice, None, choice["groups"][0], choice["settled"]))
        for group in choice["groups"]:
            del undecided[group]
    for group, answer in undecided.items():
        settled = all(one["outcome"] != "unsettled" for one in answer.get("rivals", []))
        points.append(build_point(answer, format_model_name(answer), group, settled))
    return points, list(dict.fromkeys(notes))


def _group_winners(points: list[Point]) -> list[Winner]:
    """Most points first, and last the points without an answer."""
    workloads = _group_by(points, lambda point: point.coordinates[0])
    winners = []
    for name, won in _group_by(points, lambda point: point.winner).items():
        parts = _group_by(won, lambda point: point.coordinates[0])
        scopes = [_describe_region(part, workloads[key]) for key, part in parts.items()]
        winners.append(Winner(name, _join_names(scopes, "and"), won))
    return sorted(winners, key=lambda winner: (winner.name is None, -len(winner.points)))


def _list_axis_values(points: list[Point]) -> list[list[str]]:
    rows = (point.coordinates for point in points)
    return [list(dict.fromkeys(column)) for column in zip(*rows, strict=False)]


def _describe_region(won: list[Point], points: list[Point]) -> str:
    """`won` among one workload's `points`: by axis values if it is their product, else a count."""
    name = points[0].coordinates[0]
    if len(won) == len(points):
        return name
    axes = _list_axis_values(won)
    if len(won) != math.prod(map(len, axes)):
        return f"{len(won):,} of {len(points):,} points of {name}"
    conditions = [
        values[0] + "".join(f" or {value.partition('=')[2]}" for value in values[1:])
        for values, all_values in zip(axes, _list_axis_values(points), strict=False)
        if len(values) < len(all_values)
    ]
    return f"{name} ({', '.join(conditions)})"


def _describe_winners(winners: list[Winner], model: str | None) -> str:
    answer = f"answer with {model}" if model else "answer"
    named = [winner for winner in winners if winner.name]
    sentences = []
    for winner in named[:MAX_NAMES]:
        batch_sizes = {point.batch_size for point in winner.points}
        batch_size = batch_sizes.pop() if len(batch_sizes) == 1 else None
        name = f"{winner.name} at batch size {batch_size}" if batch_size else winner.name
        sentences.append(f"Use {name} for {winner.scope}.")
    if others := named[MAX_NAMES:]:
        point_count = sum(len(winner.points) for winner in others)
        sentences.append(f"Other variants win {format_count(point_count, 'more point')}.")
    sentences += [f"There is no {answer} for {one.scope}." for one in winners if not one.name]
    unsettled = [point for one in named for point in one.points if not point.settled]
    if unsettled:
        labels = _join_names([point.workload for point in unsettled], "and")
        sentences.append(f"The {answer} for {labels} is unsettled.")
    return " ".join(sentences)


def _get_sort_key(coordinate: str) -> float:
    """A numeric value; other values sort last, in the config's order."""
    try:
        return float(coordinate.partition("=")[2])
    except ValueError:
        return math.inf


def _list_changes(points: list[Point]) -> Iterator[str]:
    """A sentence for each step along an axis at which the winner changes."""
    for name, workload in _group_by(points, lambda point: point.coordinates[0]).items():
        for axis in range(1, len(_list_axis_values(workload))):
            lines = defaultdict(list)
            for point in sorted(workload, key=lambda one: _get_sort_key(one.coordinates[axis])):
                coordinates = point.coordinates
                lines[" ".join(coordinates[1:axis] + coordinates[axis + 1 :])].append(point)
            steps = defaultdict(list)
            for context, line in lines.items():
                for before, after in pairwise(line):
                    if before.winner != after.winner:
                        steps[_describe_step(before, after, axis)].append(context)
            for step, contexts in steps.items():
                is_general = len(contexts) == len(lines)
                condition = "" if is_general else f" with {_join_names(contexts, 'or')}"
                yield f"In {name}{condition}, the winner changes {step}."


def _describe_step(before: Point, after: Point, axis: int) -> str:
    ends = [f"{one.winner or 'none'} at {one.coordinates[axis]}" for one in (before, after)]
    return f"from {ends[0]} to {ends[1]}"
