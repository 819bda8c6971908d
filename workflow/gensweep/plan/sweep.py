"""The plan of a whole sweep."""

from dataclasses import dataclass
from pathlib import Path

from gensweep.config.sweep import Sweep
from gensweep.core.errors import UserError
from gensweep.core.machine import get_machine, has_device
from gensweep.plan.cells import ModelPlanner
from gensweep.plan.fingerprints import FileDigests
from gensweep.plan.goals import check_limits, check_prices
from gensweep.plan.graph import Graph, PlannedJob, ResourceRequest, get_jobs_directory
from gensweep.plan.models import ModelResolver
from gensweep.plan.naming import CellNamer, add_varied_columns
from gensweep.plan.options import RunOptions
from gensweep.plan.points import Point, count_points, expand_axes
from gensweep.plan.prompts import plan_sample
from gensweep.plan.runners import RunnerPlanner, list_environments
from gensweep.runtime.interpreter import get_installed_version, list_installed_versions
from gensweep.runtime.selector import EnvironmentSelector, check_engines_installed
from gensweep.specs.stages import ReportSpec, SweepSpec
from gensweep.specs.targets import Environment
from gensweep.store.code_digest import digest_modules

MAX_CELLS = 20_000


@dataclass(frozen=True)
class PlannedSweep:
    """A sweep's cells and jobs."""

    plan: SweepSpec
    graph: Graph
    last: PlannedJob
    cache_dir: Path
    warnings: list[str]  # shown before anything runs


def _includes_model(models: list[str] | None, model: str) -> bool:
    return models is None or model in models


def _check_sweep(config: Sweep, origin: Path, request: RunOptions) -> None:
    """All that can be refused without reading a model or asking the Hub."""
    cells = sum(
        sum(count_points(v) for v in config.variants.values() if _includes_model(v.models, model))
        * sum(
            count_points(w) for w in config.workloads.values() if _includes_model(w.models, model)
        )
        for model in config.models
    )
    if not 0 < cells <= MAX_CELLS:
        fix = "Split it, or shorten its lists." if cells else "Check each `models` list."
        raise UserError(f"{origin} makes {cells:,} cells; a sweep has 1 to {MAX_CELLS:,}. {fix}")
    check_prices(config, origin)
    for name, variant in config.variants.items():
        for python in filter(None, variant.python if not variant.packages else ()):
            check_engines_installed(variant.engine, python)
        for device in variant.device:
            if not request.cluster and not any(variant.url) and not has_device(device):
                raise UserError(
                    f"{origin}: variants.{name}.device = {device!r}: this machine has no such "
                    "device. Use `device: cpu`, or run where it exists."
                )


def _list_points(config: Sweep, section: str, model: str) -> list[Point]:
    items = getattr(config, section).items()
    return [
        p
        for name, item in items
        if _includes_model(item.models, model)
        for p in expand_axes(name, item)
    ]


def _needs_weights(config: Sweep, model: str) -> bool:
    local = [one for one in config.variants.values() if not any(one.url)]
    may_be_loaded = (_includes_model(one.models, model) or any(one.speculate) for one in local)
    return bool(config.quality) or any(may_be_loaded)


def _get_cache_dir(config: Sweep) -> Path:
    return config.cache_dir or Path("results").resolve() / "cache"


def select_sweep_environments(config: Sweep, selector: EnvironmentSelector) -> list[Environment]:
    """The environments of every variant and draft in `config`, whatever this machine's devices."""
    cache_dir = _get_cache_dir(config)
    models = ModelResolver(
        Graph(get_jobs_directory(config.name)), cache_dir, FileDigests(cache_dir), False
    )
    sources = {name: models.resolve(model) for name, model in config.models.items()}
    runners = RunnerPlanner(models, sources, 0, selector)
    return [
        environment
        for name, source in sources.items()
        for variant in _list_points(config, "variants", name)
        for environment in list_environments(runners.plan_runner(source, variant, 1))
    ]


def list_sweep_packages(selector: EnvironmentSelector) -> dict[str, str]:
    """Every package of the running interpreter, and the lock of each managed environment."""
    locks = {f"environment {build.name}": build.key for build in selector.builds.values()}
    return dict(sorted((list_installed_versions(None) | locks).items()))


def plan_sweep(config: Sweep, origin: Path, request: RunOptions) -> PlannedSweep:
    """Every cell and job of `config`, which was read from the file `origin`."""
    _check_sweep(config, origin, request)
    results, cache_dir = Path("results").resolve(), _get_cache_dir(config)
    graph, digests = Graph(get_jobs_directory(config.name)), FileDigests(cache_dir)
    used = {name for workload in config.workloads.values() for name in workload.dataset}
    samples = {
        name: plan_sample(dataset, graph, cache_dir, digests, request.refresh)
        for name, dataset in config.datasets.items()
        if name in used
    }
    warnings = check_limits(config, origin, samples)
    models = ModelResolver(graph, cache_dir, digests, request.refresh)
    sources = {
        name: models.resolve(model, _needs_weights(config, name))
        for name, model in config.models.items()
    }
    default_threads = 0 if request.cluster else get_machine().cores
    runners = RunnerPlanner(models, sources, default_threads, EnvironmentSelector(request.refresh))
    lister = CellNamer(config, origin.resolve().parent, samples)

    listings, jobs = [], [sampled.job for sampled in samples.values()]
    for name, source in sources.items():
        variants, workloads = (
            _list_points(config, "variants", name),
            _list_points(config, "workloads", name),
        )
        if variants and workloads:
            measuring = ModelPlanner(config, request, source, runners, samples, variants, workloads)
            own = lister.name_cells(
                name, variants, workloads, [measuring.plan_cells(v) for v in variants]
            )
            jobs += measuring.plan_jobs([listing.cell for listing in own])
            listings += own
    digests.save()

    own_versions = {
        name: get_installed_version(name) or ""
        for name in ("gensweep", "snakemake", "transformers")
    }
    plan = SweepSpec(
        name=config.name,
        directory=results / config.name,
        listings=add_varied_columns(listings),
        gate=config.quality,
        price_per_hour=config.price_per_hour,
        config=config.model_dump(mode="json"),
        models={name: source.about for name, source in sources.items()},
        samples={name: sampled.entry for name, sampled in samples.items()},
        packages=list_sweep_packages(runners.selector),
        versions=dict(sorted((own_versions | runners.selector.versions).items())),
        code=digest_modules("stages.aggregate"),
    )
    needs = ResourceRequest(2000 + len(listings) // 2)
    last = graph.add("aggregate", "results", plan, jobs, needs=needs)
    report = ReportSpec(plan.directory, digest_modules("stages.render_report", "stages.summarize"))
    for stage in ("render_report", "summarize"):
        last = graph.add(stage, "results", report, [last], needs=needs)
    return PlannedSweep(plan, graph, last, cache_dir, warnings)
