"""Giving cells their ids, names and baselines."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from gensweep.config.model import Model
from gensweep.config.sweep import Sweep
from gensweep.core.columns import Row
from gensweep.plan.points import Point, format_value
from gensweep.plan.prompts import PlannedSample
from gensweep.plan.servers import SERVER_KEYS
from gensweep.specs.cells import Cell, CellMetadata
from gensweep.store.cache import compute_digest

# Settings at these values stay out of a cell's id, so that a later release can add others.
UNSET: tuple[object, ...] = (None, False, {})
# Here false or 0 is a choice, and differs from leaving the key out.
NO_DEFAULT = ("chat_template", "options", "overrides", "merge_adapter")


@dataclass
class CellNamer:
    """Ids digest what a cell means, so they hold across names, machines and library versions."""

    config: Sweep
    directory: Path  # the config's
    samples: dict[str, PlannedSample]
    ids: Counter[str] = field(default_factory=Counter)

    def name_cells(
        self, model: str, variants: list[Point], workloads: list[Point], cells: list[list[Cell]]
    ) -> list[CellMetadata]:
        """A model's cells, given by variant and then by workload point."""
        model_meaning = self._describe_model(self.config.models[model])
        variant_meanings = list(map(self._describe_variant, variants))
        groups: dict[tuple[str, str], str] = {}
        listings = []
        for index, workload in enumerate(workloads):
            sampled = self.samples.get(workload["dataset"])
            asked = self._make_portable({**workload.values, "dataset": sampled and sampled.content})
            is_choice = self.config.workloads[workload.name].objective != "latency"
            label = workload.format_label(without="batch_size" if is_choice else None)
            if (workload.name, label) not in groups:
                rivals = {**asked, "batch_size": None} if is_choice else asked
                groups[workload.name, label] = self._make_unique(
                    compute_digest(model_meaning, rivals)
                )
            meanings = [
                {"model": model_meaning, "variant": one, "workload": asked}
                for one in variant_meanings
            ]
            ids = [self._make_unique(compute_digest(meaning)[:12]) for meaning in meanings]
            # Only servers run under load, so there the first of them is the baseline.
            needs_server = any(workload[key] for key in SERVER_KEYS)
            servers = [i for i, row in zip(ids, cells, strict=True) if row[index].trial]
            baseline = servers[0] if needs_server and servers else ids[0]
            for variant, meaning, cell_id, row in zip(variants, meanings, ids, cells, strict=True):
                cell = replace(
                    row[index], id=cell_id, group=groups[workload.name, label], baseline=baseline
                )
                point = {
                    k: format_value(k, v) for k, v in (variant.values | workload.values).items()
                }
                listings.append(
                    CellMetadata(
                        cell, _get_name_columns(model, variant, workload), point, meaning, label
                    )
                )
        return listings

    def _describe_model(self, model: Model) -> Any:
        """Its revision is left out, for `compare` to match across, unless the sweep has several."""
        revisions = {
            one.revision for one in self.config.models.values() if one.source == model.source
        }
        return self._make_portable(
            model.model_dump(exclude={"revision"} if len(revisions) == 1 else None)
        )

    def _describe_variant(self, variant: Point) -> Any:
        """`merge_adapter` is unset at its default, which is true."""
        merge_adapter = None if variant["merge_adapter"] else False
        return self._make_portable(variant.values | {"merge_adapter": merge_adapter})

    def _make_unique(self, key: str) -> str:
        self.ids[key] += 1
        return key if self.ids[key] == 1 else f"{key}-{self.ids[key]}"

    def _make_portable(self, value: Any, verbatim: bool = False) -> Any:
        value = to_jsonable_python(value)
        if isinstance(value, dict):
            kept = {}
            for key, item in value.items():
                exact = verbatim or key.startswith(NO_DEFAULT)
                if item not in ((None, {}) if exact else UNSET):
                    kept[key] = self._make_portable(item, exact)
            return kept
        is_path = isinstance(value, str) and value.startswith(os.sep)
        return os.path.relpath(value, self.directory) if is_path else value


def _get_name_columns(model: str, variant: Point, workload: Point) -> dict[str, Any]:
    return {
        "model": model,
        "variant": variant.name,
        "workload": workload.name,
        "variant_label": variant.format_label(),
        "workload_label": workload.format_label(),
        "engine": format_value("engine", variant["engine"]),
        "speculate": format_value("speculate", variant["speculate"]),
    }


def add_varied_columns(listings: list[CellMetadata]) -> list[CellMetadata]:
    """Gives a column to each setting that varies in the sweep and has none of its own."""
    keys = dict.fromkeys(key for listing in listings for key in listing.point)
    varied = [
        key
        for key in keys
        if key not in Row.__dataclass_fields__
        and len({listing.point.get(key) for listing in listings}) > 1
    ]
    return [
        replace(one, columns=one.columns | {key: one.point.get(key) for key in varied})
        for one in listings
    ]
