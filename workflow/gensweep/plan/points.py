"""Expanding a variant's or a workload's axes into points."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from gensweep.config.variant import AUTO_PRECISION, Speculate, Variant
from gensweep.config.workload import DEFAULT_NEW_TOKENS, Workload
from gensweep.servers import LAUNCHERS
from gensweep.store.cache import compute_digest

NOT_AXES = {
    "models",
    "options",
    "objective",
    "min_task_score",
    "constraints",
    "packages",
    "stop",
    "price_per_hour",
    "api_key_env",
}
SELF_EXPLAINING = {"engine", "precision", "device", "dataset"}
OPTION = "options."


@dataclass(frozen=True)
class Point:
    """One value from each axis of the variant or workload called `name`."""

    name: str
    values: dict[str, Any]
    varied: list[str]

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    @property
    def options(self) -> dict[str, Any]:
        """The engine's options."""
        return {k.removeprefix(OPTION): v for k, v in self.values.items() if k.startswith(OPTION)}

    def format_label(self, without: str | None = None) -> str:
        """The name, with the value of each axis that varies."""
        parts = [_format_setting(key, self[key]) for key in self.varied if key != without]
        return " ".join([self.name, *parts])


def _format_setting(key: str, value: Any) -> str:
    unset = "auto" if key in ("threads", "chat_template") else "none"
    text = unset if value is None else str(format_value(key, value))
    return text if key in SELF_EXPLAINING else f"{key.removeprefix(OPTION)}={text}"


def format_value(key: str, value: Any) -> Any:
    """A setting as a table shows it."""
    if isinstance(value, Speculate):
        return _describe_speculation(value)
    if key in ("engine", "artifact", "json_schema") and value:
        return Path(value).name
    if key == "packages" and value:
        return ", ".join(value)
    if key == "stop" and value:
        return ", ".join(map(repr, value))
    return str(value) if isinstance(value, dict | list) else value


def _describe_speculation(speculate: Speculate) -> str:
    """Names every setting that is not the default, so that the points of an axis differ."""
    source = speculate.draft.source if speculate.draft else None
    kind = {None: "ngram", "self": "self"}.get(source) or f"draft {Path(source or '').name}"
    engine = speculate.engine and Path(speculate.engine).name
    words = ["assisted" if speculate.assisted else None, kind, engine, speculate.precision]
    tuned = speculate.model_dump(include={"max_draft", "ngram"}, exclude_defaults=True)
    settings = [f"{key}={value}" for key, value in (tuned | speculate.options).items()]
    return " ".join([*filter(None, words), *settings])


def _list_axes(section: Variant | Workload) -> dict[str, list[Any]]:
    options = getattr(section, "options", {})
    own = {key: values for key, values in section if key not in NOT_AXES}
    if isinstance(section, Variant):
        own["api_key_env"] = [section.api_key_env]
        own["packages"] = [tuple(sorted(section.packages)) or None]
    else:
        own["stop"] = [tuple(section.stop) or None]
    return own | {OPTION + key: values for key, values in options.items()}


def count_points(section: Variant | Workload) -> int:
    """How many points there are at most, without making them."""
    return math.prod(map(len, _list_axes(section).values()))


def expand_axes(name: str, section: Variant | Workload) -> list[Point]:
    """The points, in the config's order. Points that would do the same work are one."""
    axes = _list_axes(section)
    varied = [key for key, values in axes.items() if len(values) > 1]
    points: dict[str, Point] = {}
    for combination in product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        if isinstance(section, Workload):
            _normalize_workload(values)
        elif values["precision"] == AUTO_PRECISION:
            launcher = LAUNCHERS.get(values["engine"])
            values["precision"] = launcher.default_precision if launcher else "fp32"
        points.setdefault(compute_digest(values), Point(name, values, varied))
    return list(points.values())


def _normalize_workload(workload: dict[str, Any]) -> None:
    workload["top_p"] = workload["top_p"] or 1.0
    if not workload["temperature"]:
        workload.update(top_k=0, top_p=1.0, seed=0)
    if not any(workload[key] for key in ("new_tokens", "max_new_tokens", "max_total_tokens")):
        workload["max_new_tokens"] = DEFAULT_NEW_TOKENS
