"""Splitting the user's prompts into those that the search sees and those that it never does."""

import json
import random
from dataclasses import dataclass

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError
from gensweep.data.sampling import sample_dataset

MAX_RECORDS = 1024


@dataclass(frozen=True)
class PromptSplit:
    """Two JSON Lines files with no prompt in common.

    Two seeds of one file would not do: the gate draws further records beside those it timed.
    """

    search: bytes
    held_out: bytes


def split_prompts(dataset: Dataset) -> PromptSplit:
    """Seeded halves of the dataset's distinct prompts."""
    sample = sample_dataset(dataset.model_copy(update={"sample": MAX_RECORDS, "reference": False}))
    rows = (
        {"messages": record.messages} | ({"tools": record.tools} if record.tools else {})
        for record in sample.records
    )
    lines = list(dict.fromkeys(f"{json.dumps(row, ensure_ascii=False)}\n".encode() for row in rows))
    if len(lines) < 2:
        raise UserError(
            f"{dataset.path} has one distinct prompt. The search needs one, and its confirmation "
            "another; give 16 or more that are like your real ones."
        )
    random.Random(dataset.seed).shuffle(lines)
    return PromptSplit(search=b"".join(lines[1::2]), held_out=b"".join(lines[::2]))
