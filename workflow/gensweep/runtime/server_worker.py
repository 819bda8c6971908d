"""A server behind the requests that a `Worker` answers, so that one judge serves both."""

import fcntl
import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from gensweep.core.errors import EngineFailure, Unsupported
from gensweep.core.machine import count_physical_cores
from gensweep.core.records import EMPTY_STOP, Prompt, Sequence
from gensweep.core.tokens import Tokens
from gensweep.data.reply_tokens import recover_tokens
from gensweep.engines.base import Decoding
from gensweep.engines.converted import read_length_limit
from gensweep.runtime.server_process import ServerProcess
from gensweep.servers import LAUNCHERS
from gensweep.servers.generic import MAX_PROBE_REQUESTS
from gensweep.specs.job import Job
from gensweep.specs.servers import Endpoint, LoadRun, Reply, Request
from gensweep.specs.targets import Runner
from gensweep.store.cache import compute_digest, read_record

CONTEXT_STEP = 256  # a slot's context is a multiple of this, with room for a tag
TAG_TOKENS = 16
# A server that takes text tokenizes it again, which can merge a few tokens.
MAX_MISSING_TOKENS, MAX_MISSING_SHARE = 3, 0.03
SNIPPET = "import subprocess\n\nsubprocess.run({command!r})\n"


class ServerWorker:
    """`new_tokens` gives the longest output for each prompt set that it will be sent."""

    def __init__(
        self, runner: Runner, job: Job, threads: int | None, new_tokens: Mapping[Path, int]
    ) -> None:
        assert runner.server
        self.runner, self.job, self.spec = runner, job, runner.server
        self.is_endpoint = isinstance(self.spec, Endpoint)
        # An endpoint's prefix cache outlives our process.
        self.tag_generator = random.Random(None if self.is_endpoint else 0)
        self.launcher = LAUNCHERS[self.spec.launcher]
        self.threads = threads or runner.target.setup.threads or count_physical_cores()
        sets = {entry: read_record(entry, list[Prompt]) for entry in new_tokens}
        self.prompts = {tuple(one.tokens): one for prompts in sets.values() for one in prompts}
        longest = max(len(p.tokens) + new_tokens[e] for e, prompts in sets.items() for p in prompts)
        context = -(-(longest + TAG_TOKENS) // CONTEXT_STEP) * CONTEXT_STEP
        context = min(context, runner.target.setup.model.context or context)
        self.server = ServerProcess(self.spec, runner.target, job, context, self.threads)

    def load(self, adapter: Path | None = None) -> None:
        """Start the server, or connect to it."""
        if isinstance(self.spec, Endpoint):
            self._count_requests(self.spec, MAX_PROBE_REQUESTS)
        self.server.start()
        self.gpu_monitor = self.server.gpu_monitor
        self.loaded = {
            name: getattr(self.server, name) for name in ("settings", "versions", "load_s")
        }

    def close(self) -> None:
        """Stop a launched server."""
        self.server.close()

    def send_request(self, method: str, timeout_s: float | None = None, **arguments: Any) -> Any:
        """As `Worker.send_request`. A server gives no logits, and keeps no figure of its own."""
        match method:
            case "generate":
                return self._generate(**arguments)
            case "begin_cell":
                self.server.reset_peak()
            case "read_peaks":
                return self.server.read_peak_mb(), None
            case "render_snippet" if any(
                str(arguments["path"]) in one for one in self.server.command
            ):
                return SNIPPET.format(command=self.server.command)
        return None

    def _generate(self, prompts: list[Tokens], decoding: Decoding) -> dict[str, Any]:
        known = [self.prompts[tuple(tokens)] for tokens in prompts]
        requests = [Request(p.tokens, p.text, p.messages, decoding, p.tools) for p in known]
        replies = self.run_load(requests, self.job.call_timeout_s).replies
        check_replies(replies)
        return {
            "outputs": [reply.token_ids for reply in replies],
            "finish_reasons": [reply.finish_reason for reply in replies],
        }

    def run_load(self, requests: list[Request], timeout_s: float, **schedule: Any) -> LoadRun:
        """As `ServerProcess.run_load`, with the token ids and counts of each success filled in.

        Raises EngineFailure if the server did other work than it was asked to.
        """
        if isinstance(self.spec, Endpoint):
            self._count_requests(self.spec, len(requests))
        variables = self.runner.chat_template_kwargs or None
        requests = [replace(request, chat_template_kwargs=variables) for request in requests]
        self._check_length_limit(requests)
        run = self.server.run_load(requests, timeout_s, **schedule)
        if len(run.replies) < len(requests):
            raise EngineFailure(f"the server hung: it answered no request in {2 * timeout_s:g} s")
        replies = [
            r if r.error else self._complete_reply(requests[r.index], r) for r in run.replies
        ]
        return replace(run, replies=replies)

    def _check_length_limit(self, requests: list[Request]) -> None:
        limit = read_length_limit(self.runner.target.path)
        longest = max(len(one.tokens) + one.decoding.max_new_tokens for one in requests)
        if limit and longest > limit.tokens:
            raise Unsupported(
                f"the export differs from transformers past this model's {limit.setting} of "
                f"{limit.tokens:,} tokens, and a request has up to {longest:,}"
            )

    def _complete_reply(self, request: Request, reply: Reply) -> Reply:
        model, limit = self.runner.target.setup.model, request.decoding.max_new_tokens
        sent_count, read_count = len(request.tokens), reply.prompt_tokens
        if (
            read_count
            and sent_count - read_count > MAX_MISSING_TOKENS + MAX_MISSING_SHARE * sent_count
        ):
            raise EngineFailure(
                f"the server read {read_count} of a prompt's {sent_count} tokens. It truncates "
                "prompts, or has another tokenizer or chat template than the model"
            )
        finish_reason = "length" if reply.finish_reason == "length" else "stop"
        tokens = reply.token_ids
        if tokens is None:
            tokens = recover_tokens(
                self.runner.target.tokenizer, reply.chunk_texts, reply.completion_tokens
            )
        has_eos = bool(tokens) and tokens[-1] in model.eos_ids
        if not tokens and request.stop:
            finish_reason = EMPTY_STOP
        if not tokens or (finish_reason == "stop" and not request.stop and not has_eos):
            tokens = [*tokens, (*model.eos_ids, model.pad_id)[0]]
        count = reply.completion_tokens or min(len(tokens), limit)
        is_cut_short = finish_reason == "length" and (reply.completion_tokens or limit) < limit - 1
        if count > limit + 1 or is_cut_short or (request.decoding.force_length and count < limit):
            exactly = "exactly" if request.decoding.force_length else "up to"
            raise EngineFailure(
                f"the server wrote {count} tokens when asked for {exactly} {limit}, "
                f"and ended with {reply.finish_reason!r}"
            )
        return replace(
            reply, token_ids=tokens, completion_tokens=count, finish_reason=finish_reason
        )

    def _count_requests(self, endpoint: Endpoint, count: int) -> None:
        """All jobs of a sweep share one count for each URL."""
        with (self.job.directory / f"{compute_digest(endpoint.url)}.requests").open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if sum(map(int, file.read().split())) + count > self.job.max_endpoint_requests:
                raise EngineFailure(
                    f"this would pass {self.job.max_endpoint_requests:,} requests to "
                    f"{endpoint.url}. Raise measure.max_endpoint_requests"
                )
            print(count, file=file)


def check_replies(replies: list[Reply] | list[Sequence]) -> None:
    """Raises the first error, for requests of which none may fail."""
    if errors := [reply.error for reply in replies if reply.error]:
        raise EngineFailure(f"{len(errors)} of {len(replies)} requests failed: {errors[0]}")
