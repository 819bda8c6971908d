"""From a model and a variant point to what an engine process loads."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gensweep.config.model import Model
from gensweep.config.variant import Speculate
from gensweep.engines import BUILT_IN, get_unsupported_reason, load_engine_class
from gensweep.engines.base import TUNED, Decoding, Setup
from gensweep.plan.calibration import PlannedCalibration, plan_calibration
from gensweep.plan.fingerprints import digest_plugin
from gensweep.plan.graph import PlannedJob, ResourceRequest
from gensweep.plan.models import ModelResolver, Source
from gensweep.plan.points import Point
from gensweep.plan.prompts import get_tokenizer_entry
from gensweep.plan.servers import plan_server
from gensweep.runtime.selector import EnvironmentRequest, EnvironmentSelector, is_engine_installed
from gensweep.servers import LAUNCHERS
from gensweep.specs.targets import Artifact, Environment, Runner, Speculation
from gensweep.store.cache import compute_digest, get_entry_path
from gensweep.store.code_digest import WORKER, digest_modules

DRAFT_ENGINES = ("onnxruntime", "openvino")  # by the speed of a single int4 step on a CPU
VOCABULARY_PADDING = 1024  # sizes this close may be one tokenizer, padded differently


def digest_engine(engine: str) -> str:
    """The digest of an engine's source."""
    if engine in BUILT_IN:
        return digest_modules(f"engines.{engine}.engine")
    file, _, name = engine.rpartition(":")
    return compute_digest(digest_plugin(Path(file)), name)


def build_environment_request(variant: Point) -> EnvironmentRequest:
    """What the variant's own engine needs."""
    device_kind, packages = variant["device"].partition(":")[0], variant["packages"] or ()
    return EnvironmentRequest((variant["engine"],), device_kind, variant["python"], packages)


def list_environments(runner: Runner) -> list[Environment]:
    """Every environment that exports or runs for `runner`."""
    pairs = [(artifact.environment, artifact.export_environment) for artifact in runner.exports]
    return [runner.environment, *(one for pair in pairs for one in pair if one)]


def get_artifact_key(artifact: Artifact) -> object:
    """What decides an artifact's behaviour once it is loaded."""
    setup = artifact.setup
    running = setup.device, setup.compile, setup.options, setup.batch_parts, setup.role
    return artifact.entry.name, running


def get_unmerged_refusal(runner: Runner) -> str | None:
    """Why the runner cannot be a variant with `merge_adapter: false`."""
    if runner.server or runner.target.engine != "torch":
        return "merge_adapter: false needs the torch engine"
    if runner.speculation:
        return "merge_adapter: false cannot go with speculate"
    return None if runner.adapter else "merge_adapter: false needs a model with an `adapter`"


def get_runner_refusal(runner: Runner, decoding: Decoding | None, batch_size: int) -> str | None:
    """Why a runner cannot do this, as far as planning can tell."""
    target, speculation = runner.target, runner.speculation
    if speculation and (batch_size > 1 or (decoding and decoding.num_beams > 1)):
        return "speculative decoding takes one sequence at a time, without beams"
    if speculation and speculation.assisted and target.engine != "torch":
        return "transformers' assisted generation needs the torch engine"
    if speculation and speculation.assisted and decoding and decoding.logprobs:
        return "transformers' assisted generation returns no logprobs"
    if speculation and not speculation.assisted:
        decoding = None  # the speculative loop does the choosing
    if runner.server:
        decoding, batch_size = None, 1  # only the export is the engine's
    for artifact in runner.exports:
        whose = "" if artifact is target else "for the draft, "
        if artifact.engine in BUILT_IN and (
            reason := get_unsupported_reason(
                load_engine_class(artifact.engine), artifact.setup, decoding, batch_size
            )
        ):
            return f"{artifact.engine}: {whose}{reason}"
        ours, theirs = target.setup.model, artifact.setup.model
        if abs(ours.vocab_size - theirs.vocab_size) > VOCABULARY_PADDING:
            return (
                f"the draft has another vocabulary ({theirs.vocab_size:,} tokens, the model "
                f"{ours.vocab_size:,}); choose a draft from the same family"
            )
        if ours.encoder_decoder != theirs.encoder_decoder:
            return "the draft and the model must both be causal, or both encoder-decoder"
    return None


@dataclass
class RunnerPlanner:
    """Makes runners, and the export jobs of those that are used."""

    models: ModelResolver
    named: dict[str, Source]
    default_threads: int  # 0 on a cluster, where the node decides
    selector: EnvironmentSelector
    sources: dict[Path, Source] = field(default_factory=dict)  # by artifact entry
    cpu_exports: set[Path] = field(default_factory=set)  # the entries that servers load
    calibration_jobs: dict[Path, list[PlannedJob]] = field(default_factory=dict)  # by entry

    def plan_runner(
        self,
        source: Source,
        variant: Point,
        batch_parts: int,
        calibration: PlannedCalibration | None = None,
    ) -> Runner:
        """What `variant` loads for `source`. `calibration` applies if its precision is `tuned`."""
        if variant["engine"] in LAUNCHERS:
            return self._plan_server_runner(source, variant)
        speculate: Speculate | None = variant["speculate"]
        is_unmerged = source.adapter and not variant["merge_adapter"]
        setup = Setup(
            source.info,
            variant["precision"],
            variant["threads"] or self.default_threads,
            variant["device"],
            variant["compile"],
            variant.options,
            "target" if speculate and not speculate.assisted else "plain",
            batch_parts,
            adapter=str(source.adapter) if is_unmerged else None,
        )
        request = build_environment_request(variant)
        target = self._plan_artifact(source, request, setup, variant["artifact"], calibration)
        runner = Runner(
            target, base=source.without_adapter or source.directory, adapter=source.adapter
        )
        if not speculate:
            return runner
        draft = self._plan_draft(speculate, source, target, request) if speculate.draft else None
        if draft:
            request = replace(request, engines=(target.engine, draft.engine))
        settings = speculate.max_draft, speculate.ngram, speculate.assisted
        speculation = Speculation(draft, *settings, self.selector.select(request))
        return replace(runner, speculation=speculation)

    def _plan_server_runner(self, source: Source, variant: Point) -> Runner:
        launcher, precision = LAUNCHERS[variant["engine"]], variant["precision"]
        setup = Setup(
            source.info,
            launcher.precisions.get(precision, precision),
            variant["threads"] or self.default_threads,
            variant["device"],
            variant["compile"],
        )
        request = EnvironmentRequest((launcher.export_engine,), "cpu")
        # The export is that for a CPU, whatever device the server uses.
        target = self._plan_artifact(
            source, request, replace(setup, device="cpu"), variant["artifact"]
        )
        self.cpu_exports.add(target.entry)
        return Runner(
            replace(target, setup=setup), None, plan_server(variant), source.chat_template_kwargs
        )

    def add_environment_job(self, environment: Environment | None) -> PlannedJob | None:
        """The job that builds `environment`, if it is a managed one."""
        if not environment or not environment.is_managed:
            return None
        build = self.selector.builds[environment]
        return self.models.graph.add("build_environment", build.name, build, (), [build.directory])

    def add_export_job(self, artifact: Artifact) -> PlannedJob:
        """The job that exports `artifact`, the same for every way of running it."""
        source, setup = self.sources[artifact.entry], artifact.setup
        plain = Setup(
            source.info,
            setup.precision,
            device=setup.device if artifact.entry not in self.cpu_exports else "cpu",
            options=_get_export_options(artifact.engine, setup),
        )
        spec = replace(artifact, setup=plain)
        # Other engines' converters hold the model at fp32, several times over.
        is_converted = artifact.engine != "torch"
        size_mb = source.fp32_mb if is_converted else source.estimate_size_mb(setup.precision)
        copies = 4 if is_converted else 2
        needs = ResourceRequest(2000 + copies * size_mb, 20 + size_mb // 500)
        if artifact.calibration:  # one more fp32 copy, its activations, and passes over prompts
            needs = ResourceRequest(needs.mem_mb + 2 * size_mb, needs.minutes + size_mb // 50)
        if artifact.export_environment:  # the slowest export; longer jobs start first
            needs = replace(needs, minutes=2 * needs.minutes)
        needs = needs.with_gpu(plain.device, source.estimate_size_mb(setup.precision))
        name = artifact.name
        environments = artifact.environment, artifact.export_environment
        inputs = [source.job, *map(self.add_environment_job, environments)]
        inputs += self.calibration_jobs.get(artifact.entry, [])
        return self.models.graph.add("export_artifact", name, spec, inputs, [spec.entry], needs)

    def _plan_artifact(
        self,
        source: Source,
        request: EnvironmentRequest,
        setup: Setup,
        supplied: Path | None,
        calibration: PlannedCalibration | None = None,
    ) -> Artifact:
        cache_dir, (engine,) = self.models.cache_dir, request.engines
        environment = self.selector.select(request)
        exporter = environment if supplied else self.selector.select_for_export(request)
        is_tuned = setup.precision == TUNED and engine in BUILT_IN and not supplied
        calibration = (calibration or plan_calibration()) if is_tuned else None
        entry = get_entry_path(
            cache_dir,
            "export_artifact",
            f"{source.name}-{Path(engine).name.partition('.')[0]}-{setup.precision}",
            source.key,
            (source.info.trust_remote_code, self._digest_other_files(source, engine, supplied)),
            setup.device.partition(":")[0],
            _get_export_options(engine, setup),
            calibration and calibration.key,
            bool(setup.adapter),
            (environment.key, exporter.key),
            (digest_engine(engine), digest_modules("stages.export_artifact", WORKER)),
        )
        self.sources[entry] = source
        if calibration:
            self.calibration_jobs[entry] = calibration.jobs
        tokenizer = get_tokenizer_entry(source, cache_dir)
        base = source.without_adapter if setup.adapter else None
        return Artifact(
            entry=entry,
            engine=engine,
            environment=environment,
            setup=setup,
            source=supplied or base or source.directory,
            supplied=bool(supplied),
            tokenizer=tokenizer,
            export_environment=None if exporter == environment else exporter,
            calibration=calibration.spec if calibration else None,
        )

    def _digest_other_files(self, source: Source, engine: str, supplied: Path | None) -> object:
        """What the engine may read beside the model's own files."""
        if supplied:
            return self.models.digests.digest_path(supplied)
        if engine in BUILT_IN or source.job:
            return None
        directories = (
            f for f in source.directory.glob("[!._]*/") if f.is_dir() and f.name != "results"
        )
        return {
            directory.name: self.models.digests.digest_path(directory) for directory in directories
        }

    def _plan_draft(
        self, speculate: Speculate, source: Source, target: Artifact, request: EnvironmentRequest
    ) -> Artifact:
        assert speculate.draft
        is_self = speculate.draft.source == "self"
        draft = source if is_self else self._resolve_draft(speculate.draft)
        role = "plain" if speculate.assisted else "draft"
        setup = replace(
            target.setup, model=draft.info, options=speculate.options, role=role, compile=False
        )
        engines = [speculate.engine] if speculate.engine else [target.engine]
        if not speculate.engine and not speculate.assisted and setup.device == "cpu":
            engines = [*DRAFT_ENGINES, target.engine]
        precisions = [speculate.precision or "int4"]
        if not speculate.precision and not is_self:
            precisions = ["int4"] * (not speculate.assisted) + [target.setup.precision]
        choices = [(e, replace(setup, precision=p)) for p in precisions for e in engines]
        loadable = (choice for choice in choices if can_load(*choice, request.python))
        engine, setup = next(loadable, choices[-1])
        return self._plan_artifact(draft, replace(request, engines=(engine,)), setup, None)

    def _resolve_draft(self, model: Model) -> Source:
        if model.source in self.named:
            return self.named[model.source]
        return self.models.resolve(model)


def _get_export_options(engine: str, setup: Setup) -> dict[str, Any]:
    if engine not in BUILT_IN:
        return setup.options
    return {k: v for k, v in setup.options.items() if k in load_engine_class(engine).export_options}


def can_load(engine: str, setup: Setup, python: str | None) -> bool:
    """Whether the engine takes this model at this precision, and `python`, if given, has it."""
    if engine not in BUILT_IN:
        return True
    is_available = not python or is_engine_installed(engine, python)
    return is_available and not get_unsupported_reason(load_engine_class(engine), setup)
