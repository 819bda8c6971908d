"""Selecting and encoding the prompts on which a `tuned` export is calibrated."""

import json
from collections import defaultdict
from contextlib import suppress
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from gensweep.core.errors import UserError
from gensweep.core.tokens import Tokens
from gensweep.data.chat_template import ChatTemplate
from gensweep.data.conversation import make_user_turn
from gensweep.data.encoding import Encoder
from gensweep.data.record import Record, Sample
from gensweep.engines.base import Calibration
from gensweep.specs.inputs import PromptSet
from gensweep.specs.targets import Artifact
from gensweep.stages.preparation.loading import load_tokenizer
from gensweep.store.cache import read_record

DATA = Path(__file__).with_name("calibration_text")  # model-written; the gate uses none of it
PROMPT_COUNT = 32
MAX_PROMPT_TOKENS = 256


def build_calibration(artifact: Artifact) -> tuple[Calibration, list[int]]:
    """The export's calibration, and the ids of the dataset records in it."""
    spec, model = artifact.calibration, artifact.setup.model
    assert spec
    tokenizer = load_tokenizer(artifact.source, model)
    samples = {one.sample: read_record(one.sample, Sample) for one in spec.sets if one.sample}
    spare = dict(zip(samples, select_spare_records(list(samples.values())), strict=True))
    per_set = [[(one, record) for record in spare[one.sample]] for one in spec.sets if one.sample]
    own = filter(None, chain(*zip_longest(*per_set)))
    built_in = ((spec.sets[0], record) for record in _load_built_in_records())
    limit = min(MAX_PROMPT_TOKENS, (model.context or 2**31) // 2)
    prompts: dict[tuple[int, ...], int] = {}  # tokens -> record id
    for formatting, record in chain(own, built_in):
        with suppress(UserError):  # such as a record that exceeds max_input_tokens
            tokens = _create_encoder(tokenizer, formatting).encode_record(record).tokens
            if max(tokens) < model.vocab_size:
                prompts[tuple(_remove_middle(tokens, limit))] = record.id
        if len(prompts) == PROMPT_COUNT:
            break
    if len(prompts) < 2:
        raise UserError(
            "precision: tuned has fewer than 2 calibration prompts that the model can read. "
            "Raise the workload's max_input_tokens, or use another precision."
        )
    calibration = Calibration([list(tokens) for tokens in prompts], spec.min_top1, spec.max_kl)
    return calibration, [record_id for record_id in prompts.values() if record_id >= 0]


def select_spare_records(samples: list[Sample]) -> list[list[Record]]:
    """For each sample, records from the last half of its spare ones; the gate keeps the rest.

    A record is left out if its messages are timed or scored, or if a record with another id has
    them too, since the gate skips calibration records by their ids.
    """
    measured = {json.dumps(record.messages) for sample in samples for record in sample.records}
    ids = defaultdict(set)
    for record in chain(*(sample.spare for sample in samples)):
        ids[json.dumps(record.messages)].add(record.id)
    eligible = {text for text, found in ids.items() if len(found) == 1} - measured
    halves = (sample.spare[::-1][: len(sample.spare) // 2] for sample in samples)
    return [[one for one in half if json.dumps(one.messages) in eligible] for half in halves]


def _load_built_in_records() -> list[Record]:
    lines = (DATA / "prompts.txt").read_text(encoding="utf-8").splitlines()
    return [Record(-1, make_user_turn(line)) for line in lines]


def _create_encoder(tokenizer: Any, formatting: PromptSet) -> Encoder:
    is_chat = tokenizer.chat_template and formatting.chat_template is not False
    template = ChatTemplate(tokenizer, formatting.template_kwargs) if is_chat else None
    return Encoder(tokenizer, template, formatting.max_input_tokens)


def _remove_middle(tokens: Tokens, limit: int) -> Tokens:
    """At most `limit` tokens, with the template's start and the question's end."""
    head_length = limit // 4
    return tokens[:head_length] + tokens[head_length:][head_length - limit :]
