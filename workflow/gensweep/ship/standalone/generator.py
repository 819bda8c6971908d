"""A shipped directory's model: prompts in, completions out."""

import random
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from gensweep.core.errors import EngineFailure, UserError
from gensweep.core.gpu import find_gpu
from gensweep.core.machine import get_machine, has_device
from gensweep.core.records import Prompt
from gensweep.measure.batches import Batch, get_context_overflow, make_batches
from gensweep.ship.standalone.backends import Completion, EngineBackend, ServerBackend
from gensweep.ship.standalone.prompts import PromptEncoder, PromptInput
from gensweep.ship.standalone.settings import SETTINGS_FILE, TOKENIZER_DIRECTORY, Settings
from gensweep.specs.cells import Trial
from gensweep.specs.job import Job
from gensweep.specs.servers import Endpoint
from gensweep.specs.targets import Environment

SEED_STRIDE = 1_000_003


class Generator:
    """Loads the model on first use, and ends its process on leaving the `with` block."""

    def __init__(
        self, directory: Path, settings: Settings, environment: Environment | None = None
    ) -> None:
        """`environment` runs the engine. The default is this interpreter."""
        self.settings, setup = settings, settings.model.setup
        if not is_endpoint(settings) and not has_device(setup.device):
            raise UserError(f"this model was measured on {setup.device}, which is absent here.")
        self.encoder = PromptEncoder(settings.prompts, directory / TOKENIZER_DIRECTORY, setup.model)
        self.log_directory = Path(tempfile.mkdtemp(prefix="gensweep-"))
        job = Job(self.log_directory / "engine.log", sys.stderr, self.log_directory, [])
        self.backend = (
            ServerBackend(directory, settings, settings.server, job)
            if settings.server
            else EngineBackend(directory, settings, environment or Environment(), job)
        )
        self.is_started = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.backend.close()
        if not isinstance(error, EngineFailure):  # its message names the log
            shutil.rmtree(self.log_directory, ignore_errors=True)

    def generate(
        self,
        inputs: Sequence[PromptInput],
        max_new_tokens: int | None = None,
        seed: int | None = None,
    ) -> list[Completion]:
        """One completion per input, in their order. Without `seed`, each call samples anew."""
        prompts = [self.encoder.encode_prompt(index, one) for index, one in enumerate(inputs)]
        if not prompts:
            return []
        seed = random.randrange(2**31) if seed is None else seed
        if type(seed) is int and seed >= 0:  # `make_batches` refuses any other
            # Batch N draws with seed + N, so seeds are spread out. The sweep's own stays as it is.
            measured_seed = self.settings.decoding.seed
            seed = (measured_seed + (seed - measured_seed) * SEED_STRIDE) % 2**31
        batch_size = 1 if self.settings.server else self.settings.batch_size
        if not self.settings.model.setup.compile:  # or each smaller batch would be compiled anew
            batch_size = min(batch_size, len(prompts))
        batches = self.make_batches(prompts, max_new_tokens, seed, batch_size)
        rows = [row for batch in batches for row in batch.rows]
        by_row = dict(zip(rows, self.generate_batches(prompts, batches), strict=True))
        return [by_row[row] for row in range(len(prompts))]

    def refresh(self, adapter: str) -> None:
        """Generate with the peft adapter in the directory `adapter` from now on."""
        if self.settings.refresh.refusal or not isinstance(self.backend, EngineBackend):
            raise UserError(f"this directory cannot refresh: {self.settings.refresh.refusal}.")
        self.backend.refresh(Path(adapter))

    def make_batches(
        self, prompts: list[Prompt], max_new_tokens: int | None, seed: int, batch_size: int
    ) -> list[Batch]:
        """Batches as the sweep forms them. Raises UserError if one exceeds a model's context."""
        settings, setup = self.settings, self.settings.model.setup
        for name, value, minimum in (("max_new_tokens", max_new_tokens, 1), ("seed", seed, 0)):
            if value is not None and (type(value) is not int or value < minimum):
                raise UserError(f"{name} must be an integer of {minimum} or more, not {value!r}.")
        limit = max_new_tokens or settings.decoding.max_new_tokens
        trial = Trial(
            timing=Path(),
            prompts=Path(),
            sample=None,
            decoding=replace(settings.decoding, max_new_tokens=limit, seed=seed),
            batch_size=batch_size,
            samples_per_prompt=1,
            max_total_tokens=settings.max_total_tokens,
            stop=settings.stop,
        )
        batches = make_batches(prompts, trial)
        draft = settings.speculation and settings.speculation.draft
        for model in [setup.model, draft.setup.model] if draft else [setup.model]:
            for batch in batches:
                lengths = batch.shape[1], batch.decoding.max_new_tokens
                if reason := get_context_overflow(model, *lengths):
                    raise UserError(
                        f"prompt {batch.rows[0] + 1}: {reason}. Shorten it, or set "
                        f"prompts.max_input_tokens in {SETTINGS_FILE}."
                    )
        return batches

    def generate_batches(self, prompts: list[Prompt], batches: list[Batch]) -> list[Completion]:
        """The completion of each row of each batch."""
        if not self.is_started:
            self.backend.start()
            self.is_started = True
        return self.backend.generate_batches(prompts, batches)


def is_endpoint(settings: Settings) -> bool:
    """Whether the model runs behind a URL, on hardware that is not known."""
    return bool(settings.server and isinstance(settings.server.target, Endpoint))


def describe_processor_difference(settings: Settings) -> str | None:
    """How this machine's processor or GPU differs from the measured one, if it does."""
    measured, current = settings.machine.processor, get_machine().processor
    if settings.gpu:
        gpu = find_gpu(settings.model.setup.device)
        measured, current = settings.gpu, gpu.name if gpu else "no GPU"
    if measured == current or is_endpoint(settings):
        return None
    return f"speed and quality were measured on {measured}, and this machine has {current}"


def list_hardware_warnings(settings: Settings) -> list[str]:
    """Why the measured figures may not hold on this machine."""
    warnings = []
    if difference := describe_processor_difference(settings):
        warnings.append(
            f"{difference}. Kernels round differently between processors, so the quality verdict "
            "may not hold here."
        )
    cores, threads = get_machine().cores, settings.model.setup.threads
    if cores < min(threads, settings.machine.cores) and not is_endpoint(settings):
        warnings.append(
            f"this was measured with {threads} threads, and this machine has cores for {cores}. "
            f"Lower model.setup.threads in {SETTINGS_FILE}."
        )
    return warnings
