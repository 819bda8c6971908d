"""A prompt as read from a dataset, before any tokenizer has seen it."""

import dataclasses
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Record:
    """One usable record. `messages` is a single user turn unless the file holds conversations."""

    id: int  # its index among the file's records, from 0
    messages: list[dict[str, Any]]  # as chat templates take them; ends with a user or tool turn
    reference: str | None = None
    database: str | None = None  # the SQLite file on which `sql_execution` runs
    shorten: str | None = None  # the part of the last turn that truncation takes from: a schema
    tools: list[dict[str, Any]] | None = None  # function schemas, for the chat template
    labels: list[str] | None = None  # all of the dataset's references, for the `label` metric
    columns: dict[str, str] = dataclasses.field(default_factory=dict, compare=False)  # as the file

    @property
    def user_text(self) -> str:
        """The last user turn."""
        texts = (turn.get("content") for turn in reversed(self.messages) if turn["role"] == "user")
        return next(texts, None) or ""


@dataclass(frozen=True)
class Sample:
    """The records drawn from a dataset, and what a reader should know about the rest."""

    records: list[Record]
    spare: list[Record]  # further records, in seeded order, for scoring quality
    total: int  # usable records in the file
    field: str  # where the prompt came from, for the report
    metric: str | None = None  # None where no record has a reference
    skipped: dict[str, int] = dataclasses.field(default_factory=dict)  # reason -> records
    reference_field: str | None = None  # where the references came from, for the report
