"""A first config that suits some models and this machine."""

import json
import re
from collections.abc import Callable, Container, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import yaml

from gensweep.config.candidates import LLAMACPP_TYPES, select_source_precision
from gensweep.config.gpu_candidates import list_gpu_variants
from gensweep.config.load import validate_flags
from gensweep.core.machine import get_machine, has_device
from gensweep.data import builtin
from gensweep.data.sampling import check_dataset
from gensweep.engines import load_engine_class
from gensweep.engines.base import ModelInfo, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.plan.models import estimate_parameter_count
from gensweep.plan.runners import can_load
from gensweep.store import hub

# Engine and precisions, likeliest winner first. A first sweep tries the first few that can run.
CANDIDATES = [
    ("onnxruntime", ["int8", "int4"]),
    ("openvino", ["int8"]),
    ("llamacpp", ["int8", "int4"]),
    ("ctranslate2", ["int8", "fp32"]),
    ("torch", ["bf16"]),
]
FIRST_SWEEP_ENGINES = 2
ENCODER_DECODER_CANDIDATES = [("ctranslate2", ["int8", "fp32"]), ("torch", ["int8_dynamic"])]
DATASET_COMMENTS = {
    "sample": "  # more prompts take longer, and represent yours better",
    "per_line": "  # true: a prompt per line; false, with no `sample`: the whole file as one",
}

LOOKUP_TEMPLATE = "  # lookup: {{{}, speculate: ngram}}  # pays where outputs repeat the prompt"
TEMPLATE = """\
# Written for {hardware}.
# Paths start at this file's directory. A list in place of a value is an axis of the sweep.

models:  # each is a source, or {{source: ..., revision: ..., adapter: ...}}
{models}

datasets:
{dataset}

variants:  # the first is the baseline
{variants}

workloads:
  prompts: {{dataset: prompts, max_new_tokens: 64{limit}}}  # ends at end-of-sequence
  # bulk: {{dataset: prompts, batch_size: [1, 8], objective: throughput}}  # picks the batch size
  # grid: {{prompt_tokens: [32, 128], new_tokens: 64}}  # exact lengths

# How close to the source model a variant must stay. `balanced` admits a good 4-bit model.
quality: {{level: strict}}
"""


def _quote_value(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _render_dataset(settings: dict[str, Any] | None, relative: Callable[[Path], str]) -> str:
    if settings is None:
        texts = [record.messages[-1]["content"] for record in builtin.load_prompts()[:4]]
        lines = ["  prompts:  # use your own with {path: prompts.jsonl, sample: 8}", "    prompts:"]
        return "\n".join(lines + [f"      - {_quote_value(text)}" for text in texts])
    written = settings | {"path": relative(settings["path"])}
    lines = [
        f"    {key}: {_quote_value(value)}{DATASET_COMMENTS.get(key, '')}"
        for key, value in written.items()
    ]
    return "\n".join(["  prompts:", *lines])


def build_dataset_settings(prompts: Path, field: str | None, whole_file: bool) -> dict[str, Any]:
    """How a first sweep reads the file `prompts`."""
    settings: dict[str, Any] = {"path": prompts, "field": field} if field else {"path": prompts}
    if whole_file:
        return settings | {"per_line": False}
    if prompts.name.lower().removesuffix(".gz").endswith((".txt", ".md")):
        settings["per_line"] = True
    return settings | {"sample": 8}


def _create_unique_name(name: str, taken: Container[str]) -> str:
    names = chain([name], (f"{name}_{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def _list_candidates(info: ModelInfo, baseline: str) -> Iterator[tuple[str, str]]:
    """Each engine that can run the model on a CPU, with its precisions."""
    for engine, requested in ENCODER_DECODER_CANDIDATES if info.encoder_decoder else CANDIDATES:
        precisions = [
            precision
            for precision in requested
            if (engine, precision) != ("torch", baseline)
            and can_load(engine, Setup(info, precision), None)
        ]
        if precisions and (engine != "llamacpp" or info.model_type in LLAMACPP_TYPES):
            yield engine, ", ".join(precisions)


def _render_scope(models: list[str], infos: dict[str, ModelInfo]) -> str:
    return f", models: {_quote_value(models)}" if len(models) < len(infos) else ""


def _render_gpu_variants(infos: dict[str, ModelInfo]) -> str:
    groups: dict[tuple[str, str], list[str]] = {}  # the models of each variant
    for model, info in infos.items():
        for name, variant in list_gpu_variants(info).items():
            text = yaml.safe_dump(variant, default_flow_style=True, sort_keys=False, width=1000)
            groups.setdefault((name, text.strip()[1:-1]), []).append(model)
    bodies = {name: text + _render_scope(models, infos) for (name, text), models in groups.items()}
    lines = [f"  {name}: {{{body}}}" for name, body in bodies.items()]
    static = [body for name, body in bodies.items() if name.startswith("static")]
    return "\n".join([*lines, *map(LOOKUP_TEMPLATE.format, static[:1])])


def _render_cpu_variants(infos: dict[str, ModelInfo], max_parameters: int) -> str:
    baseline = select_source_precision(max_parameters)
    lines = [f"  baseline: {{engine: torch, precision: {baseline}}}"]
    groups: dict[tuple[bool, str, str], list[str]] = {}  # the models of each variant
    for model, info in infos.items():
        for index, candidate in enumerate(_list_candidates(info, baseline)):
            groups.setdefault((index >= FIRST_SWEEP_ENGINES, *candidate), []).append(model)
    names: list[str] = []
    for (is_comment, engine, precisions), models in sorted(groups.items(), key=lambda g: g[0][0]):
        names.append(_create_unique_name(engine, names))
        settings = f"engine: {engine}, precision: [{precisions}]{_render_scope(models, infos)}"
        lines.append(f"  {'# ' * is_comment}{names[-1]}: {{{settings}}}")
    for (_, engine, precisions), models in islice(groups.items(), 1):
        if "session" in load_engine_class(engine).features:
            precision, scope = precisions.partition(",")[0], _render_scope(models, infos)
            lines.append(LOOKUP_TEMPLATE.format(f"engine: {engine}, precision: {precision}{scope}"))
    return "\n".join(lines)


def _name_models(models: list[str]) -> dict[str, str]:
    """Each distinct source under a config key."""
    named: dict[str, str] = {}
    for model in dict.fromkeys(models):
        name = re.sub(r"[^\w.-]+", "_", Path(model).name, flags=re.ASCII).strip("_.-")
        named[_create_unique_name(name if name and models[1:] else "model", named)] = model
    return named


def render_config(
    models: list[str], prompts: dict[str, Any] | None, relative: Callable[[Path], str]
) -> str:
    """The config's text. `relative` turns a path into one that starts at the config."""
    named = _name_models(models)
    requested = {
        "models": {name: {"source": model} for name, model in named.items()},
        "datasets": {"prompts": prompts or {"prompts": ["x"]}},
        "variants": {"baseline": {"engine": "torch"}},
        "workloads": {"prompts": {"dataset": "prompts"}},
    }
    config = validate_flags(requested, {"source": "model", "path": "prompts"})
    check_dataset(config.datasets["prompts"])
    infos, lines, parameter_counts = {}, [], []
    for name, model in named.items():
        source = config.models[name].source
        if Path(source).is_absolute():
            pin, source = hub.read_directory_pin(Path(source)), relative(Path(model).expanduser())
        else:
            pin = hub.pin_repository(source, "main", Path("results/cache"))
        infos[name] = parse_model_info(pin.config, pin.generation)
        parameter_counts.append(pin.parameters or estimate_parameter_count(pin.config))
        key = name if name == "model" else _quote_value(name)  # YAML would read 1.5 as a number
        lines.append(f"  {key}: {_quote_value(source)}")
    context = min((info.context for info in infos.values() if info.context), default=0)
    if has_device("cuda"):
        variants = _render_gpu_variants(infos)
    else:
        variants = _render_cpu_variants(infos, max(parameter_counts))
    return TEMPLATE.format(
        hardware=get_machine().hardware,
        models="\n".join(lines),
        dataset=_render_dataset(prompts, relative),
        variants=variants,
        limit=f", max_input_tokens: {context - 64}" if 128 <= context <= 2048 else "",
    )
