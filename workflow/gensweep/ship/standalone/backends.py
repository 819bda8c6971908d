"""Sending batches to an engine's process or to a server, through the handles that a sweep uses."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from gensweep.core.errors import UserError
from gensweep.core.records import Prompt
from gensweep.core.tokens import Tokens
from gensweep.data.reply_tokens import recover_tokens
from gensweep.data.stop_strings import count_tokens_until_stop, decode_until_stop
from gensweep.data.tokenizer import decode_tokens, load_tokenizer
from gensweep.engines import BUILT_IN
from gensweep.measure.batches import Batch
from gensweep.runtime.refresher import Refresher
from gensweep.runtime.server_process import ServerProcess
from gensweep.runtime.server_worker import check_replies
from gensweep.runtime.supervisor import Supervisor
from gensweep.servers import LAUNCHERS
from gensweep.ship.standalone.settings import (
    DECODER_DIRECTORY,
    EXPORT_ENVIRONMENT,
    KERNEL_DIRECTORY,
    REFRESH_REQUIREMENTS,
    SETTINGS_FILE,
    TOKENIZER_DIRECTORY,
    ModelSettings,
    ServerSettings,
    Settings,
)
from gensweep.specs.job import Job
from gensweep.specs.servers import LaunchedServer, Request
from gensweep.specs.targets import Artifact, Environment, Runner, Speculation


@dataclass(frozen=True)
class Completion:
    """One generated sequence."""

    text: str
    tokens: Tokens
    token_count: int  # as `tokens_per_s` counts them
    prompt_tokens: Tokens
    logprobs: list[float] | None = None


@dataclass(frozen=True)
class ShippedArtifact(Artifact):
    """An artifact whose `entry` is a shipped directory."""

    relative_path: Path = Path()

    @property
    def path(self) -> Path:
        """What the engine loads."""
        return self.entry / self.relative_path

    @property
    def kernel_directory(self) -> Path:
        """The cache of compiled kernels."""
        return self.entry / KERNEL_DIRECTORY


def build_artifact(directory: Path, model: ModelSettings, environment: Environment) -> Artifact:
    """The artifact that `model` describes in the shipped `directory`."""
    adapter = model.setup.adapter and str(directory / model.setup.adapter)
    return ShippedArtifact(
        entry=directory,
        engine=model.engine if model.engine in BUILT_IN else str(directory / model.engine),
        environment=environment,
        setup=replace(model.setup, adapter=adapter),
        source=directory / TOKENIZER_DIRECTORY,
        supplied=True,
        tokenizer=directory / DECODER_DIRECTORY,
        relative_path=model.path,
    )


class EngineBackend:
    """An engine in a process of its own."""

    def __init__(
        self, directory: Path, settings: Settings, environment: Environment, job: Job
    ) -> None:
        self.settings, self.decoder = settings, directory / DECODER_DIRECTORY
        setup = settings.model.setup
        # Engines see no text, but they can end a row at any token that holds a whole stop string.
        eos_ids = (*setup.model.eos_ids, *self._list_stop_token_ids())
        setup = replace(setup, model=replace(setup.model, eos_ids=eos_ids))
        target = build_artifact(directory, replace(settings.model, setup=setup), environment)
        if settings.refresh.has_export_environment:
            python = str(directory / EXPORT_ENVIRONMENT / "bin" / "python")
            target = replace(target, export_environment=Environment(python))
        runner = Runner(target, base=directory / base if (base := settings.refresh.base) else None)
        if one := settings.speculation:
            draft = build_artifact(directory, one.draft, environment) if one.draft else None
            speculation = Speculation(draft, one.max_draft, one.ngram, one.assisted, environment)
            runner = replace(runner, speculation=speculation)
        self.supervisor = Supervisor(runner, job)
        self.refresher = Refresher(self.supervisor)

    def _list_stop_token_ids(self) -> list[int]:
        if not (stop := self.settings.stop):
            return []
        vocab_size = self.settings.model.setup.model.vocab_size
        count = min(vocab_size, load_tokenizer(self.decoder).get_vocab_size())
        texts = (decode_tokens(self.decoder, [token]) for token in range(count))
        return [token for token, text in enumerate(texts) if any(one in text for one in stop)]

    def start(self) -> None:
        """Load the model."""
        with self.supervisor.use_worker():
            pass

    def close(self) -> None:
        """End the engine's process."""
        self.supervisor.stop()
        self.refresher.close()

    def refresh(self, adapter: Path) -> None:
        """Generate with `adapter` from now on."""
        exporter = self.supervisor.runner.target.export_environment
        if not find_spec("peft") or (exporter and not Path(str(exporter.python)).exists()):
            raise UserError(
                f"refresh needs more packages, such as those of {REFRESH_REQUIREMENTS}. Run the "
                "commands under Refresh in README.md."
            )
        self.refresher.apply_adapter(adapter)

    def generate_batches(self, prompts: list[Prompt], batches: list[Batch]) -> list[Completion]:
        """The completion of each row of each batch."""
        return [completion for batch in batches for completion in self._generate_batch(batch)]

    def _generate_batch(self, batch: Batch) -> list[Completion]:
        """A stop string of several tokens is found only after a call. So the first call ends at
        the length of the longest timed output, and is repeated in full if a row needs more."""
        limit, first_limit = batch.decoding.max_new_tokens, self.settings.longest_output_tokens
        if batch.stop and first_limit < limit:
            completions = self._generate_up_to(batch, first_limit)
            if all(self._has_ended(one.tokens, batch.stop) for one in completions):
                return completions
        return self._generate_up_to(batch, limit)

    def _has_ended(self, tokens: Tokens, stop: tuple[str, ...]) -> bool:
        is_eos = tokens[-1] in self.settings.model.setup.model.eos_ids
        return is_eos or count_tokens_until_stop(self.decoder, tokens, stop) is not None

    def _generate_up_to(self, batch: Batch, limit: int) -> list[Completion]:
        decoding = replace(batch.decoding, max_new_tokens=limit)
        reply = self.supervisor.send_request(
            "generate", self.supervisor.job.call_timeout_s, prompts=batch.prompts, decoding=decoding
        )
        completions = []
        for row, prompt in enumerate(batch.prompts):
            tokens = reply["outputs"][row][: batch.limits[row]]
            tokens = tokens[: count_tokens_until_stop(self.decoder, tokens, batch.stop)]
            text = decode_until_stop(self.decoder, tokens, batch.stop)
            logprobs = reply["logprobs"] and reply["logprobs"][row][: len(tokens)]
            completions.append(Completion(text, tokens, len(tokens), prompt, logprobs))
        return completions


class ServerBackend:
    """A server that is launched on a loopback port, or an endpoint that is already running."""

    def __init__(
        self, directory: Path, settings: Settings, server: ServerSettings, job: Job
    ) -> None:
        self.settings, self.server, self.job = settings, server, job
        self.decoder, target = directory / DECODER_DIRECTORY, server.target
        if isinstance(target, LaunchedServer):
            python = target.program if Path(target.program).is_absolute() else None
            program, version = LAUNCHERS[target.launcher].find_program(python)
            if version != target.version:
                print(
                    f"warning: {target.launcher} is version {version} here, and "
                    f"{target.version} was measured.",
                    file=job.terminal,
                )
            target = replace(target, program=program)
        artifact = build_artifact(directory, settings.model, Environment())
        threads = settings.model.setup.threads
        self.process = ServerProcess(target, artifact, job, server.context_tokens, threads)

    def start(self) -> None:
        """Return once the server has loaded the model."""
        self.process.start()

    def close(self) -> None:
        """End a launched server."""
        self.process.close()

    def generate_batches(self, prompts: list[Prompt], batches: list[Batch]) -> list[Completion]:
        """The completion of each row of each batch, with `concurrency` requests in flight."""
        requests = [
            self._build_request(prompts[row], batch, index)
            for batch in batches
            for index, row in enumerate(batch.rows)
        ]
        run = self.process.run_load(requests, self.job.call_timeout_s, self.server.concurrency)
        if len(run.replies) < len(requests):
            raise UserError(f"the server stopped answering. See {self.job.log}")
        check_replies(run.replies)
        completions = []
        for reply in run.replies:
            count = reply.completion_tokens
            tokens = reply.token_ids or recover_tokens(self.decoder, reply.chunk_texts, count)
            # transformers serve leaves the stop string in its text.
            ends = (reply.text.index(one) for one in self.settings.stop if one in reply.text)
            text = reply.text[: min(ends, default=None)]
            completions.append(
                Completion(text, tokens, count or len(tokens), requests[reply.index].tokens)
            )
        return completions

    def _build_request(self, prompt: Prompt, batch: Batch, index: int) -> Request:
        limit, context_tokens = batch.limits[index], self.server.context_tokens
        is_launched = isinstance(self.server.target, LaunchedServer)
        if is_launched and len(prompt.tokens) + limit > context_tokens:
            raise UserError(
                f"prompt {prompt.record + 1} needs {len(prompt.tokens)} + {limit} tokens, and the "
                f"server was measured with a context of {context_tokens}. Raise "
                f"server.context_tokens in {SETTINGS_FILE}."
            )
        seed = (batch.decoding.seed * len(batch.rows) + index) % 2**31
        return Request(
            tokens=prompt.tokens,
            text=prompt.text,
            messages=prompt.messages,
            decoding=replace(batch.decoding, max_new_tokens=limit, seed=seed),
            tools=prompt.tools,
            stop=batch.stop,
            json_schema=self.server.json_schema,
            disable_cache=self.server.disable_cache,
            chat_template_kwargs=self.settings.prompts.chat_template_kwargs or None,
        )
