"""Sending a cell's prompts to a server: a batch at once, or under load."""

import math
import time
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json

from gensweep.config.sweep import Measure
from gensweep.core.errors import EngineFailure
from gensweep.core.records import Call, Output, Prompt, Sequence
from gensweep.measure.batches import Batch
from gensweep.measure.load_monitor import CallMonitor
from gensweep.measure.prompt_tags import PromptTagger
from gensweep.runtime.server_worker import ServerWorker, check_replies
from gensweep.specs.cells import Trial
from gensweep.specs.servers import Reply, Request
from gensweep.store.cache import read_record

PLAIN_ATTEMPTS = 5
SCHEMA_ERROR = "its reply does not match json_schema"


@dataclass(frozen=True)
class Exchange:
    """The records of one run of requests."""

    call: Call  # a sequence per request
    outputs: list[Output | None]  # None for a request that got no reply
    client_lag_s: float


class ServerCaller:
    """As `Caller`. No timed request finds its own prompt in the server's prefix cache."""

    def __init__(
        self, worker: ServerWorker, trial: Trial, batches: list[Batch], measure: Measure
    ) -> None:
        self.worker, self.trial, self.batches, self.measure = worker, trial, batches, measure
        self.prompts = read_record(trial.prompts, list[Prompt])
        self.limits = {r: n for one in batches for r, n in zip(one.rows, one.limits, strict=True)}
        # An endpoint's own work would count as other load.
        max_other_load = math.inf if worker.is_endpoint else measure.max_other_load
        self.monitor = CallMonitor(worker.gpu_monitor, max_other_load)
        rng = worker.tag_generator
        self.tagger = PromptTagger(self.prompts, worker.runner.target.tokenizer, trial.is_grid, rng)
        self.uses_tags = bool(trial.load) or not worker.launcher.can_disable_cache
        self.start, self.sent_count = time.perf_counter(), 0
        self.outputs: dict[int, list[Output]] = {}
        self.timed_outputs: list[Output] = []

    def send_plain_prompts(self, concurrency: int) -> None:
        """Untimed. Tagged prompts are not the user's, so these outputs get the task scores."""
        rows = sorted(self.limits) * self.trial.samples_per_prompt
        outputs = self.outputs[-1] = []
        for attempt in range(PLAIN_ATTEMPTS):  # scores are paired by record, so none may be missing
            exchange = self.send_prompts(rows, False, concurrency=1 if attempt else concurrency)
            outputs += filter(None, exchange.outputs)
            rows = [row for row, output in zip(rows, exchange.outputs, strict=True) if not output]
            if not rows:
                return
        check_replies(exchange.call.sequences)

    def __call__(self, index: int, max_new_tokens: int | None = None) -> Call:
        batch = self.batches[index]
        self.sent_count = index * len(batch.rows)  # every pass gets the same seeds
        exchange = self.send_prompts(batch.rows, self.uses_tags, max_new_tokens)
        check_replies(exchange.call.sequences)
        exchange.call.batch, outputs = index, list(filter(None, exchange.outputs))
        if not max_new_tokens:
            self.timed_outputs += outputs
            if not self.uses_tags:
                self.outputs[index] = outputs[batch.repeat_count :]
        return exchange.call

    def list_outputs(self) -> tuple[list[Output], list[Output]]:
        """One pass over the user's own prompts, and the timed outputs that differ from it."""
        plain = [output for _, outputs in sorted(self.outputs.items()) for output in outputs]
        others = {repr(output): output for output in self.timed_outputs}
        for output in plain:
            others.pop(repr(output), None)
        return sorted(plain, key=lambda output: output.prompt), list(others.values())

    def send_prompts(
        self, rows: list[int], is_tagged: bool, max_new_tokens: int | None = None, **schedule: Any
    ) -> Exchange:
        """Send these prompts. `schedule` is as for `ServerProcess.run_load`."""
        requests = [self._build_request(row, is_tagged, max_new_tokens) for row in rows]
        call = Call(0, time.perf_counter() - self.start, 0, [])
        with self.monitor.watch_call(call):
            run = self.worker.run_load(requests, self.measure.call_timeout, **schedule)
        call.seconds = max(reply.end_s for reply in run.replies)
        call.disturbed |= run.was_stopped
        outputs: list[Output | None] = []
        for reply in map(self._check_schema, run.replies):
            row, tokens = rows[reply.index], requests[reply.index].tokens
            call.sequences.append(_build_sequence(row, len(tokens), reply))
            output = Output(
                row, reply.token_ids or [], reply.finish_reason, tokens if is_tagged else None
            )
            outputs.append(
                output if reply.token_ids and reply.error in (None, SCHEMA_ERROR) else None
            )
        return Exchange(call, outputs, run.client_lag_s)

    def _build_request(self, row: int, is_tagged: bool, max_new_tokens: int | None) -> Request:
        trial, prompt, limit = self.trial, self.prompts[row], self.limits[row]
        prompt = self.tagger.tag_prompt(prompt) if is_tagged else prompt
        context = self.worker.runner.target.setup.model.context or 2**31
        limit = max(1, min(limit, max_new_tokens or limit, context - len(prompt.tokens)))
        self.sent_count += 1
        seed = (trial.decoding.seed + self.sent_count) % 2**31
        return Request(
            tokens=prompt.tokens,
            text=prompt.text,
            messages=prompt.messages,
            decoding=replace(trial.decoding, max_new_tokens=limit, seed=seed),
            tools=prompt.tools,
            stop=trial.stop,
            json_schema=trial.json_schema,
            disable_cache=not self.uses_tags,
        )

    def _check_schema(self, reply: Reply) -> Reply:
        """A reply that the token limit ended need only be the start of a JSON value."""
        if self.trial.json_schema is None or reply.error:
            return reply
        from jsonschema import ValidationError, validate
        from referencing import Registry  # an empty one fetches no URL
        from referencing.exceptions import Unresolvable

        is_partial = reply.finish_reason == "length"
        try:
            value = from_json(reply.text, allow_partial=is_partial and "trailing-strings")
            if not is_partial:
                validate(value, self.trial.json_schema, registry=Registry())
        except (ValueError, ValidationError):
            return replace(reply, error=SCHEMA_ERROR)
        except Unresolvable as error:
            raise EngineFailure(
                f"json_schema has a $ref that it does not define: {error.ref}"
            ) from None
        return reply


def _build_sequence(row: int, prompt_count: int, reply: Reply) -> Sequence:
    count = 0 if reply.error else reply.completion_tokens or 0
    chunk_times = reply.chunk_times_s
    is_streamed = len(chunk_times) > 1 or count <= 2
    if not chunk_times or (
        is_streamed and len(chunk_times) < count and reply.finish_reason == "stop"
    ):
        chunk_times = [*chunk_times, reply.end_s]  # end-of-sequence has no text, and so no chunk
    # A chunk may hold several tokens. They are spread evenly over the chunks.
    indices = (-(-(n + 1) * len(chunk_times) // count) - 1 if n else 0 for n in range(count))
    return Sequence(
        prompt=row,
        prompt_tokens=prompt_count,
        output_tokens=count,
        token_times_s=[round(chunk_times[index] - reply.due_s, 6) for index in indices] or None,
        due_s=reply.due_s,
        seconds=reply.end_s - reply.due_s,
        lag_s=max(0, reply.sent_s - reply.due_s),
        cached_tokens=reply.cached_tokens,
        error=reply.error,
    )
