"""Encode all of a model's prompt sets with one load of its tokenizer."""

import random
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from gensweep.core.errors import UserError
from gensweep.core.passages import iterate_passages
from gensweep.core.records import Prompt
from gensweep.data import builtin
from gensweep.data.chat_template import ChatTemplate
from gensweep.data.encoding import Encoder, make_grid_prompts
from gensweep.data.record import Record, Sample
from gensweep.data.tokenizer import save_tokenizer
from gensweep.specs.inputs import EncodingSpec, PromptSet
from gensweep.specs.job import Job
from gensweep.stages.preparation.loading import load_tokenizer
from gensweep.store.cache import build_entry, read_record

MAX_QUALITY_RECORDS = 512


def encode_prompts(spec: EncodingSpec, job: Job) -> None:
    """Store the tokenizer, and each set's prompts."""
    if not spec.info.trust_remote_code:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # or transformers imports it
    tokenizer = load_tokenizer(spec.source, spec.info)
    continues_prompt = not spec.info.encoder_decoder
    build_entry(spec.tokenizer, partial(save_tokenizer, tokenizer, continues_prompt))
    for requested in spec.sets:
        build_entry(requested.entry, partial(_encode_set, tokenizer, spec, requested, job))


def _encode_set(
    tokenizer: Any, spec: EncodingSpec, requested: PromptSet, job: Job, _: Path
) -> list[Prompt]:
    sample = read_record(requested.sample, Sample) if requested.sample else None
    records = sample.records if sample else []
    if requested.prompt_tokens:
        own = (record.messages[-1]["content"] for record in records)
        passages = own if sample else iterate_passages()
        return make_grid_prompts(
            tokenizer, passages, requested.prompt_tokens, requested.rows, requested.for_quality
        )

    if requested.chat_template and not tokenizer.chat_template:
        raise UserError(f"chat_template is true, but {spec.source} has none. Use `auto` or false.")
    template = ChatTemplate(tokenizer, requested.template_kwargs)
    template.check_variables()
    is_chat = bool(tokenizer.chat_template) and requested.chat_template is not False
    encoder = Encoder(tokenizer, template if is_chat else None, requested.max_input_tokens)
    if requested.for_quality:
        prompts = encode_quality_prompts(encoder, sample)
        return [prompt for prompt in prompts if max(prompt.tokens) < spec.info.vocab_size]
    prompts = [encoder.encode_record(record) for record in records]
    for prompt in prompts:
        if (token_id := max(prompt.tokens)) >= spec.info.vocab_size:
            raise UserError(
                f"record {prompt.record + 1} has the token {tokenizer.decode([token_id])!r} "
                f"(id {token_id}), but {spec.source} has only {spec.info.vocab_size} embeddings. "
                "Save the model or its adapter with the resized embeddings."
            )
    if is_chat and (count := sum(_drops_tool_data(template, record) for record in records)):
        job.print_status(
            f"warning: the model's chat template ignores the tools or tool_calls of {count} "
            f"of {len(records)} records, so their prompts do not include them."
        )
    return prompts


def _drops_tool_data(template: ChatTemplate, record: Record) -> bool:
    source = str(template.tokenizer.chat_template)
    has_calls = any(turn.get("tool_calls") for turn in record.messages)
    return (bool(record.tools) and "tools" not in source) or (
        has_calls and "tool_calls" not in source
    )


def encode_quality_prompts(encoder: Encoder, sample: Sample | None) -> list[Prompt]:
    """Records that were not timed, then the timed ones for longer outputs, then built-in ones."""
    own = (
        sample.spare + random.Random(0).sample(sample.records, len(sample.records))
        if sample
        else []
    )
    prompts = []
    for record in own[:MAX_QUALITY_RECORDS] + builtin.load_prompts():
        with suppress(UserError):  # a timed record's error comes from its own set
            prompts.append(encoder.encode_record(record))
    return prompts
