"""What a cell runs: an artifact in an environment, with any draft."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gensweep.engines.base import Setup
from gensweep.servers import LAUNCHERS
from gensweep.specs.inputs import PromptSet
from gensweep.specs.servers import Endpoint, LaunchedServer


@dataclass(frozen=True)
class Environment:
    """The interpreter of an engine process."""

    python: str | None = None  # None is the job's own
    key: str = ""  # a digest of its libraries
    packages: tuple[str, ...] = ()  # the names in the variant's `packages`
    is_managed: bool = False  # build_environment creates it
    failure: str | None = None  # why `packages` could not be resolved


@dataclass(frozen=True)
class CalibrationSpec:
    """Where a `tuned` export finds its prompts, and the limits at which it aims."""

    sets: list[PromptSet]  # at least one; only their samples and formatting count
    min_top1: float
    max_kl: float | None


@dataclass(frozen=True)
class Artifact:
    """A model as one engine loads it, and export_artifact's job."""

    entry: Path
    engine: str
    environment: Environment
    setup: Setup
    source: Path  # a transformers directory or, if `supplied`, the user's own artifact
    supplied: bool
    tokenizer: Path
    export_environment: Environment | None = None  # where that is not `environment`
    calibration: CalibrationSpec | None = None

    @property
    def name(self) -> str:
        """The model, engine and precision, as file names hold them."""
        return self.entry.name.rpartition("-")[0]

    @property
    def label(self) -> str:
        """The name with the engine's options, for progress lines."""
        options = [f"{key}={value}" for key, value in self.setup.options.items()]
        return " ".join([self.name, *options, *["unmerged"] * bool(self.setup.adapter)])

    @property
    def kernel_directory(self) -> Path:
        """The cache of compiled kernels. torch keys its content by code, shape and device."""
        return self.entry.parents[1] / "compile_kernels" / self.entry.name

    @property
    def path(self) -> Path:
        """What the engine loads, once the export has run."""
        exported = self.entry / "artifact"
        return exported if exported.exists() else self.source


@dataclass(frozen=True)
class Speculation:
    """How a runner speculates."""

    draft: Artifact | None
    max_draft: int
    ngram: bool
    assisted: bool
    environment: Environment  # has the target's engine and the draft's


@dataclass(frozen=True)
class Runner:
    """A cell's target: an engine in our worker, a server that we launch, or a running endpoint."""

    target: Artifact
    speculation: Speculation | None = None
    server: LaunchedServer | Endpoint | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # for a server's template
    base: Path | None = None  # the model without its adapter, to which a refresh applies a new one
    adapter: Path | None = None

    @property
    def artifacts(self) -> list[Artifact]:
        """The target, then the draft if there is one."""
        draft = self.speculation and self.speculation.draft
        return [self.target, draft] if draft else [self.target]

    @property
    def exports(self) -> list[Artifact]:
        """The artifacts that need export_artifact. Some servers take the model as it is."""
        is_served_as_is = self.server and not LAUNCHERS[self.server.launcher].precisions
        return [] if is_served_as_is else self.artifacts

    @property
    def label(self) -> str:
        """For progress lines."""
        if isinstance(self.server, LaunchedServer):
            options = (f"{key}={value}" for key, value in self.server.options.items())
            return " ".join([self.server.launcher, self.server.precision, *options])
        return self.server.url if self.server else self.target.label

    @property
    def environment(self) -> Environment:
        """Where the process runs."""
        return Environment() if self.server else (self.speculation or self.target).environment


@dataclass(frozen=True)
class Export:
    """What an artifact holds."""

    engine: str
    setup: Setup
    source: Path
    scheme: str
    quantized_share: float | None
    export_s: float | None
    size_mb: float
    step_mb: float | None  # weights that one decoding step reads, at their nominal width
    calibration_records: list[int] = field(default_factory=list)  # ids, which the gate must skip
