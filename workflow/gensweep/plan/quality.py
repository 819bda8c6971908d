"""Planning where each cell's quality evidence is stored, and the job that collects it."""

from dataclasses import dataclass
from pathlib import Path

from gensweep.config.sweep import Quality
from gensweep.engines.base import Setup
from gensweep.plan.graph import PlannedJob, ResourceRequest
from gensweep.plan.models import Source
from gensweep.plan.prompts import get_tokenizer_entry
from gensweep.plan.runners import RunnerPlanner, digest_engine
from gensweep.runtime.selector import EnvironmentRequest
from gensweep.specs.cells import Cell, QualityPlan, Trial
from gensweep.specs.stages import QualitySpec
from gensweep.specs.targets import Artifact, Runner
from gensweep.store.cache import compute_digest, get_entry_path
from gensweep.store.code_digest import WORKER, digest_modules

CHECKPOINT_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16"}
CAPS_ATTENTION = ("gemma2",)  # some releases' default attention leaves their cap out


@dataclass
class QualityPlanner:
    """For one model."""

    source: Source
    runners: RunnerPlanner
    gate: Quality
    device: str  # of the reference

    def __post_init__(self) -> None:
        source, self.cache_dir = self.source, self.runners.models.cache_dir
        environment = self.runners.selector.select(EnvironmentRequest(("torch",)))
        self.own_precision = CHECKPOINT_PRECISIONS.get(source.dtype, "fp32")
        options = {"attention": "eager"} if source.info.model_type in CAPS_ATTENTION else {}
        setup = Setup(source.info, self.own_precision, 1, self.device, False, options, "target")
        libraries = environment.key, digest_engine("torch")
        self.key = compute_digest(
            source.key,
            setup,
            libraries,
            bool(self.gate.max_kl),
            digest_modules("stages.measure_quality", WORKER),
        )
        entry = get_entry_path(self.cache_dir, "measure_quality", source.name, self.key)
        weights, tokenizer = (
            source.without_adapter or source.directory,
            get_tokenizer_entry(source, self.cache_dir),
        )
        self.reference = Artifact(entry, "torch", environment, setup, weights, False, tokenizer)

    def plan_cell(
        self, runner: Runner, runner_key: str, trial: Trial, supplement_prompts: Path
    ) -> QualityPlan:
        """Cells that differ only in their lengths or their sampling share their supplements."""
        decoding = trial.decoding
        path = runner_key, trial.batch_size, decoding.force_length, decoding.repetition_penalty
        parts = self.key, path, supplement_prompts.name
        return QualityPlan(
            # Beside its timing, so that deleting timings leaves no evidence of other outputs.
            evidence=trial.timing.parent / f"evidence-{trial.timing.name}-{self.key}",
            supplements=get_entry_path(
                self.cache_dir, "measure_quality", runner.target.name, *parts
            ),
            supplement_prompts=supplement_prompts,
            is_source=self._is_source(runner),
        )

    def _is_source(self, runner: Runner) -> bool:
        """Whether this is plain transformers on the checkpoint, with no precision lost."""
        target, setup = runner.target, runner.target.setup
        is_plain = not (
            runner.speculation or runner.server or setup.compile or setup.options or target.supplied
        )
        is_same_library = (
            target.engine == "torch" and target.environment == self.reference.environment
        )
        return is_plain and is_same_library and setup.precision in ("fp32", self.own_precision)

    def add_job(self, cells: list[Cell], inputs: list[PlannedJob]) -> PlannedJob:
        """The job that judges `cells`, after the `inputs` that time them."""
        source, runners = self.source, self.runners
        largest_mb = max(source.estimate_size_mb(c.runner.target.setup.precision) for c in cells)
        ordered = sorted(cells, key=lambda cell: cell.id)
        spec = QualitySpec(
            self.reference, source.adapter, source.fp32_mb, largest_mb, ordered, self.gate
        )
        environments = {self.reference.environment, *(cell.runner.environment for cell in cells)}
        upstream = [*inputs, *map(runners.add_environment_job, environments)]
        minutes = 20 + len(cells) * (1 + source.fp32_mb * self.gate.max_positions // 4_000_000)
        needs = ResourceRequest(
            3000 + int(1.3 * (source.fp32_mb + largest_mb)),
            minutes,
            int(self.device.startswith("cuda")),
        )
        return runners.models.graph.add("measure_quality", source.name, spec, upstream, None, needs)
