"""One results document from those of several machines or runs."""

import copy
from collections import defaultdict
from dataclasses import asdict, fields
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from gensweep.analysis.choice.assemble import add_choices
from gensweep.analysis.document import FORMAT, Document, ObjectiveName, read_goal
from gensweep.analysis.speed import compute_cost
from gensweep.core.columns import Row, SampleRow
from gensweep.core.errors import UserError
from gensweep.quality.intervals import estimate_share
from gensweep.store.cache import compute_digest

RUN_KEYS = ("name", "created_at", "gensweep", "config", "min_top1", "versions", "packages")
MODEL_SETTINGS = ("weights", "overrides", "chat_template_kwargs")
MODEL_DIGESTS = {"source": "weights_digest", "adapter": "adapter_digest"}
MODEL_VERSIONS = ("revision", "adapter_revision", *MODEL_DIGESTS.values())


def set_price(document: Document, price_per_hour: float) -> None:
    """Price the cells of a run whose config had no `price_per_hour`. An endpoint keeps its own."""
    if known := document["config"].get("price_per_hour"):
        raise UserError(
            f"its config already has price_per_hour: {known:g}. Change it there and run the sweep "
            "again, which times nothing anew."
        )
    for cell, detail in zip(document["cells"], document["details"], strict=True):
        is_unpriced = not cell["cost_per_million_tokens"] and not detail["point"].get("url")
        if cell["status"] == "ok" and is_unpriced:
            _fill_costs(cell, price_per_hour)


def _fill_costs(cell: dict[str, Any], price_per_hour: float) -> None:
    cell["price_per_hour"] = price_per_hour
    for column, rate, count in (
        ("cost_per_1k_requests", "requests_per_s", 1e3),
        ("cost_per_million_tokens", "tokens_per_s", 1e6),
    ):
        units_per_s = cell.get(f"amortized_{rate}") or cell[rate]
        cell[column] = float(f"{compute_cost(price_per_hour, units_per_s, count):.6g}")


def _fill_newer_fields(document: Document) -> None:
    """Derive what the results of earlier releases lack."""
    price = document["config"].get("price_per_hour")
    workloads = {}
    for cell, detail in zip(document["cells"], document["details"], strict=True):
        workloads[detail["group"]] = cell["workload"]
        if price and cell["cost_per_million_tokens"] and "price_per_hour" not in cell:
            _fill_costs(cell, price)
        if cell["task_score"] is not None and "scored_records" not in cell:
            prompts = document["prompt_sets"][detail["prompt_set"]]
            count = sum(one["reference"] is not None for one in prompts) or len(prompts)
            score = estimate_share(cell["task_score"] * count, count)
            cell.update(scored_records=count, task_score_low=score.low, task_score_high=score.high)
    for answer in document["answers"]:
        answer.setdefault("rivals", [])
        if "goal" not in answer:
            answer["goal"] = read_goal(document["config"], workloads[answer["group"]])


def _describe_identities(document: Document) -> dict[str, dict[str, Any]]:
    """What tells each model from any other. Paths differ between machines, so a local model has
    its digest or, in older results, its directory's name."""
    identities = {}
    for cell, detail in zip(document["cells"], document["details"], strict=True):
        about, settings = document["models"][cell["model"]], detail["meaning"].get("model", {})
        identity: dict[str, Any] = {key: settings.get(key) for key in MODEL_SETTINGS}
        identity |= {key: about[key] for key in MODEL_VERSIONS if about.get(key)}
        identity |= {key: PurePath(about[key]).name for key in MODEL_DIGESTS if key in about}
        identities[cell["model"]] = identity | {"has_adapter": "adapter" in about}
    return identities


def _is_same_model(identity: dict[str, Any], other: dict[str, Any]) -> bool:
    shared = identity.keys() & other.keys()
    shared -= {name for name, digest in MODEL_DIGESTS.items() if digest in shared}
    return all(identity[key] == other[key] for key in shared)


class _Merger:
    """Appends one run after another to `merged`."""

    def __init__(self, merged: Document) -> None:
        self.merged = merged
        self.workload_keys: dict[str, str] = {}  # by label
        # By name in the runs' configs, and then by merged name.
        self.model_identities: dict[str, dict[str, Any]] = defaultdict(dict)

    def add_run(self, run: str, document: Document) -> None:
        merged, offset = self.merged, len(self.merged["cells"])
        models, labels = self._add_models(run, document), self._name_workloads(run, document)
        for cell, detail in zip(document["cells"], document["details"], strict=True):
            cell.update(run=run, model=models[cell["model"]])
            cell["variant_label"] += f" on {run}"
            cell["cell_id"] = detail["cell_id"] = f"{cell['cell_id']}@{run}"
            detail["group"] += f"@{run}"
            detail["baseline"] = None if detail["baseline"] is None else detail["baseline"] + offset
            if "prompt_set" in detail:
                detail["prompt_set"] += f"@{run}"
            if "record_set" in detail:
                detail["record_set"] += f"@{run}"
        for answer in document["answers"]:
            answer.update({"run": run, "model": models[answer["model"]]})
            answer["workload"] = labels[answer["workload"]]
            answer["group"] += f"@{run}"
            answer["cell"] = None if answer["cell"] is None else answer["cell"] + offset
            for rival in answer["rivals"]:
                rival["cell"] += offset
        samples = document["samples"]
        samples["cell_id"] = [f"{cell_id}@{run}" for cell_id in samples["cell_id"]]
        for column, values in merged["samples"].items():
            values += samples.get(column, [None] * len(samples["cell_id"]))
        merged["cells"] += document["cells"]
        merged["details"] += document["details"]
        merged["answers"] += document["answers"]
        merged["machines"] += [one | {"run": run} for one in document["machines"]]
        merged["prompt_sets"] |= {f"{k}@{run}": v for k, v in document["prompt_sets"].items()}
        for key, records in document.get("record_sets", {}).items():
            merged["record_sets"][f"{key}@{run}"] = records
        for name, dataset in document["datasets"].items():
            if merged["datasets"].setdefault(name, dataset) != dataset:
                merged["datasets"][f"{name} ({run})"] = dataset
        merged["runs"][run] = {key: document.get(key) for key in RUN_KEYS}

    def _add_models(self, run: str, document: Document) -> dict[str, str]:
        """Each model's merged name. Another model under a name that is taken gets its run's."""
        names = {}
        for name, identity in _describe_identities(document).items():
            known = self.model_identities[name]
            same = (key for key, other in known.items() if _is_same_model(identity, other))
            names[name] = next(same, f"{name} ({run})" if known else name)
            known.setdefault(names[name], identity)
            self.merged["models"].setdefault(names[name], document["models"][name])
        return names

    def _name_workloads(self, run: str, document: Document) -> dict[str, str]:
        """Each workload point's merged label. Points share one if they ask the same under the
        same limits and gate, whatever their names."""
        meanings = {one["group"]: one["meaning"].get("workload", {}) for one in document["details"]}
        keys = {}
        for answer in document["answers"]:
            is_free = answer["goal"]["objective"] != "latency"
            meaning = meanings[answer["group"]] | ({"batch_size": None} if is_free else {})
            keys[answer["workload"]] = compute_digest(meaning, answer["goal"], document["min_top1"])
        labels_by_key = defaultdict(list)
        for label, key in self.workload_keys.items():
            labels_by_key[key].append(label)
        labels = {}
        for label, key in keys.items():
            if free := labels_by_key[key]:
                labels[label] = free.pop(free.index(label) if label in free else 0)
            else:
                labels[label] = f"{label} ({run})" if label in self.workload_keys else label
                self.workload_keys[labels[label]] = key
        return labels


def merge_documents(
    runs: dict[str, Document], name: str, objective: ObjectiveName | None = None
) -> Document:
    """Every cell of `runs`, with each run's own answers and a new choice over them all."""
    documents = list(runs.values())
    versions = [one["versions"] for one in documents]
    merged: Document = {
        "format": FORMAT,
        "name": name,
        "created_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "gensweep": documents[0]["gensweep"],
        "runs": {},
        "config": {"runs": {run: one["config"] for run, one in runs.items()}},
        "min_top1": min(filter(None, (one["min_top1"] for one in documents)), default=None),
        "machines": [],
        "versions": {
            library: ", ".join(dict.fromkeys(one[library] for one in versions if library in one))
            for library in sorted(set().union(*versions))
        },
        "models": {},
        "datasets": {},
        "answers": [],
        "cells": [],
        "details": [],
        "samples": {column.name: [] for column in fields(SampleRow)},
        "prompt_sets": {},
        "record_sets": {},
    }
    merger = _Merger(merged)
    for run, document in copy.deepcopy(runs).items():
        _fill_newer_fields(document)
        for answer in document["answers"]:  # before workloads are matched by their goals
            answer["goal"]["objective"] = objective or answer["goal"]["objective"]
        merger.add_run(run, document)
    empty = asdict(Row())
    empty |= {key: None for cell in merged["cells"] for key in cell if key not in empty}
    merged["cells"] = [empty | cell for cell in merged["cells"]]
    add_choices(merged)
    return merged
