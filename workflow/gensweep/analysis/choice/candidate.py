"""A cell as the choice across models sees it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from gensweep.analysis.document import DatasetRecord, Detail, Document, list_record_outputs


@dataclass(eq=False)
class Candidate:
    """A timed cell of `document`."""

    document: Document
    index: int

    @property
    def cell(self) -> dict[str, Any]:
        """Its row."""
        return self.document["cells"][self.index]

    @property
    def detail(self) -> Detail:
        """What its row has no room for."""
        return self.document["details"][self.index]

    @property
    def name(self) -> str:
        """Its model and variant, and its batch size where that is an axis."""
        cell = self.cell
        batch = f" at batch size {cell['batch_size']}" * (" batch_size=" in cell["workload_label"])
        return f"{cell['model']} with {cell['variant_label']}{batch}"

    @property
    def task_score(self) -> float | None:
        """Its mean score."""
        score: float | None = self.cell["task_score"]
        return score

    @property
    def records(self) -> list[DatasetRecord]:
        """Its record set; empty for a grid and in older results."""
        return self.document.get("record_sets", {}).get(self.detail.get("record_set", ""), [])

    @cached_property
    def scored_outputs(self) -> dict[int, tuple[str, float]]:
        """By record id: the first output, and the mean score of all rollouts."""
        outputs, records = defaultdict(list), self.records
        for index, output in list_record_outputs(self.detail):
            if (score := output.get("score")) is not None:
                outputs[records[index]["id"]].append((output["text"], score))
        return {
            key: (own[0][0], fmean([score for _, score in own])) for key, own in outputs.items()
        }
