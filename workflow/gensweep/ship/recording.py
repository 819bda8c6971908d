"""Proving that a written directory reproduces the sweep, and recording its check.json."""

import math
import random
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from gensweep.core.errors import Unsupported, UserError
from gensweep.core.records import Prompt
from gensweep.core.tokens import Tokens
from gensweep.data import builtin
from gensweep.measure.batches import make_batches
from gensweep.measure.rate import compute_tokens_per_s
from gensweep.ship.measured_cell import RERUN, MeasuredCell
from gensweep.ship.standalone import check
from gensweep.ship.standalone.check import CheckSet, Comparison
from gensweep.ship.standalone.generator import Generator
from gensweep.ship.standalone.prompts import PromptInput, list_template_fields

REPLAYED_OUTPUTS = 16  # or one batch, if that is more
BUILT_IN_OUTPUTS, BUILT_IN_NEW_TOKENS = 8, 32


def check_encoding(generator: Generator, cell: MeasuredCell) -> None:
    """Raise unless the shipped tokenizer gives every timed record the sweep's token ids."""
    for record, prompt in zip(cell.records, cell.prompts, strict=False):
        if generator.encoder.encoder.encode_record(record).tokens != prompt.tokens:
            raise UserError(
                f"the tokenizer in {cell.tokenizer_source} now gives record {record.id + 1} other "
                f"token ids than were timed. {RERUN}"
            )


def select_timed_batches(generator: Generator, cell: MeasuredCell) -> CheckSet:
    """A seeded sample of the timed batches, with the sweep's outputs and its rate on them."""
    trial, timing, server = cell.trial, cell.timing, generator.settings.server
    batch_size = min(server.concurrency, len(cell.prompts)) if server and trial.load else None
    batches = make_batches(cell.prompts, replace(trial, batch_size=batch_size or trial.batch_size))
    count = min(len(batches), math.ceil(REPLAYED_OUTPUTS / len(batches[0].rows)))
    indexes = sorted(random.Random(0).sample(range(len(batches)), count))
    rows = sorted({row for index in indexes for row in batches[index].rows})
    outputs = defaultdict(list)
    for output in [*timing.outputs, *timing.other_outputs]:
        if output.tagged_prompt is None:
            outputs[output.prompt].append(output.tokens)
    # Other servers are timed on prompts that are changed for every request.
    is_comparable = not server or server.disable_cache
    calls = [call for call in timing.timed if call.batch in indexes]
    check_set = CheckSet(
        prompts=[cell.prompts[row] for row in rows],
        inputs=[cell.records[row].messages for row in rows] if cell.records else [],
        batches=[
            replace(batches[index], rows=list(map(rows.index, batches[index].rows)))
            for index in indexes
        ],
        expected=[outputs[row] for row in rows],
        tokens_per_s=compute_tokens_per_s(calls) if is_comparable else None,
        is_from_sweep=is_comparable,
    )
    # Messages alone do not give a prompt that has tools or a shortened schema.
    if any(record.tools or record.shorten for record in cell.records):
        return replace(check_set, inputs=[])
    return check_set


def replay_timed_batches(generator: Generator, check_set: CheckSet) -> Comparison | None:
    """None for a sampling server, whose seeds in a sweep depend on the order of its requests."""
    if generator.settings.server and generator.settings.decoding.temperature:
        return None
    completions = check.generate_pass(generator, check_set)
    return check.compare_outputs(check_set, completions, generator.settings)


def select_built_in_batches(generator: Generator) -> CheckSet:
    """Batches of gensweep's own prompts, formatted as the user's are. They have no outputs yet."""
    settings = generator.settings
    batch_size = settings.server.concurrency if settings.server else settings.batch_size
    limit = min(settings.decoding.max_new_tokens, BUILT_IN_NEW_TOKENS)
    fields = list_template_fields(settings.prompts)
    inputs: list[PromptInput] = []
    prompts: list[Prompt] = []
    for record in builtin.load_prompts():
        if len(prompts) == max(BUILT_IN_OUTPUTS, batch_size):
            break
        text = record.messages[0]["content"]
        candidate = dict.fromkeys(fields, text) if fields else text
        with suppress(UserError, Unsupported):  # it exceeds a limit on lengths
            prompt = generator.encoder.encode_prompt(len(prompts), candidate)
            generator.make_batches([prompt], limit, 0, 1)
            if not settings.server or len(prompt.tokens) + limit <= settings.server.context_tokens:
                inputs.append(candidate)
                prompts.append(prompt)
    if not prompts:
        raise UserError(
            "no built-in prompt fits this workload's limits on lengths, so --check needs yours. "
            "Add --include-prompts."
        )
    batches = generator.make_batches(prompts, limit, settings.decoding.seed, batch_size)
    return CheckSet(prompts, inputs, batches, [])


def record_outputs(generator: Generator, check_set: CheckSet) -> CheckSet:
    """`check_set` with the outputs that the model gives now."""
    expected: list[list[Tokens]] = [[] for _ in check_set.prompts]
    rows = [row for batch in check_set.batches for row in batch.rows]
    for row, completion in zip(rows, check.generate_pass(generator, check_set), strict=True):
        expected[row].append(completion.tokens)
    return replace(check_set, expected=expected)
