"""The variants that `gensweep tune` searches, and for which `variants: auto` stands."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from gensweep.config.gpu_candidates import list_gpu_variants
from gensweep.config.model import Model
from gensweep.config.sweep import Sweep
from gensweep.core.errors import UserError
from gensweep.core.machine import get_machine, get_memory_mb, has_device
from gensweep.core.model_files import filter_files, read_tensor_headers
from gensweep.engines import BUILT_IN, get_unsupported_reason, load_engine_class
from gensweep.engines.base import TUNED, ModelInfo, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.store import hub
from gensweep.store.cache import discard_writes

Settings = dict[str, Any]  # keys of an entry of `variants:`, with no axes

BASELINE = "baseline"
FP32_HEADROOM = 1.3
# The likeliest winner first. Each engine's usual precision is followed by ever narrower ones.
CPU_PRECISIONS = {
    "onnxruntime": ("int8", "int4"),
    "openvino": ("int8", "int4"),
    "llamacpp": ("q8_0", "q6_k", "q5_k_m", "int4"),
    "ctranslate2": ("int8",),
}
TORCH_PRECISIONS = ("bf16", "int8_dynamic", "int8_decoder_dynamic")
# Each applies to the engine's usual precision.
CPU_OPTIONS: dict[str, list[Settings]] = {
    "onnxruntime": [{"block_size": 128}],
    "openvino": [{"inference_precision": "bf16"}, {"activation_group_size": 64}],
    "llamacpp": [{"flash_attention": False}],
}
# llama.cpp declares no architectures, so only those that it is known to convert are offered.
LLAMACPP_TYPES = frozenset(
    """bloom gemma gemma2 gemma3 gemma3_text gpt2 gpt_bigcode granite llama mistral mixtral olmo2
    phi3 qwen2 qwen3 qwen3_moe smollm3 starcoder2""".split()  # noqa: SIM905
)
# Hub ids, and the smallest model of the family that has the same tokenizer.
SIBLINGS = {
    r"(HuggingFaceTB/SmolLM2?)-(?:360M|1\.7B)(-Instruct)?": r"\1-135M\2",
    r"(Qwen/Qwen2(?:\.5)?(?:-Coder)?)-(?!0\.5B)[\d.]+B(-Instruct)?": r"\1-0.5B\2",
    r"(Qwen/Qwen3)-(?!0\.6B)[\d.]+B(?:-A\d+B)?(-Base)?": r"\1-0.6B\2",
    r"(meta-llama/Llama)-3\.[1-3]-(?!1B)\d+B(-Instruct)?": r"\1-3.2-1B\2",
    r"(google/gemma-3)-(?:4|12|27)b(-it|-pt)": r"\1-1b\2",
    r"(openai-community/gpt2)-(?:medium|large|xl)": r"\1",
    r"(google/flan-t5)-(?:base|large|xl|xxl)": r"\1-small",
}


@dataclass(frozen=True)
class Candidate:
    """A variant, and how it derives from its `parent`.

    `source` is plain transformers and `root` an engine as it is usually run. `derived` has a
    narrower precision or another option than its parent, and `fallback` a wider precision.
    `refinement` keeps its parent's weights, and changes threads, speculation or the batch size.
    """

    name: str
    variant: Settings
    kind: Literal["source", "root", "derived", "fallback", "refinement"] = "root"
    parent: str | None = None
    batch_size: int = 1

    @property
    def is_tuned(self) -> bool:
        """Whether its export depends on the sweep's prompts and gate."""
        return bool(self.variant["precision"] == TUNED)


def get_default_device() -> str:
    """The device for which candidates are listed unless the user names one."""
    return "cuda" if has_device("cuda") else "cpu"


def select_source_precision(parameter_count: int) -> str:
    """The precision of plain transformers on a CPU: fp32 if that fits in memory."""
    return "fp32" if 4 * parameter_count / 1e6 * FP32_HEADROOM < get_memory_mb() else "bf16"


def list_candidates(info: ModelInfo, parameter_count: int, device: str) -> list[Candidate]:
    """The unrefined candidates that can load the model. The first is the source model."""
    if device != "cpu":
        return [
            Candidate(name, variant, "source" if name == BASELINE else "root")
            for name, variant in list_gpu_variants(info, device).items()
        ]
    source = {"engine": "torch", "precision": select_source_precision(parameter_count)}
    candidates = [Candidate(BASELINE, source, "source")]
    for engine in CPU_PRECISIONS:
        if engine != "llamacpp" or info.model_type in LLAMACPP_TYPES:
            candidates += _iterate_engine_candidates(engine, info, source["precision"] == "fp32")
    for precision in TORCH_PRECISIONS:
        variant = source | {"precision": precision}
        if variant != source and _is_supported(variant, info):
            candidates.append(Candidate(f"torch_{precision}", variant, "derived", BASELINE))
    return candidates


def _iterate_engine_candidates(engine: str, info: ModelInfo, has_fp32: bool) -> Iterator[Candidate]:
    def create_candidate(precision: str) -> Candidate:
        return Candidate(f"{engine}_{precision}", {"engine": engine, "precision": precision})

    chain = [
        candidate
        for candidate in map(create_candidate, CPU_PRECISIONS[engine])
        if _is_supported(candidate.variant, info)
    ]
    if not chain:
        return
    root = chain[0]
    others = [replace(one, kind="derived", parent=wider.name) for wider, one in pairwise(chain)]
    others.append(replace(create_candidate(TUNED), kind="derived", parent=root.name))
    for options in CPU_OPTIONS.get(engine, ()):
        suffix = "_".join(f"{key}_{value}".lower() for key, value in options.items())
        variant = root.variant | {"options": options}
        others.append(Candidate(f"{root.name}_{suffix}", variant, "derived", root.name))
    if has_fp32:
        others.append(replace(create_candidate("fp32"), kind="fallback", parent=root.name))
    yield root
    yield from (one for one in others if _is_supported(one.variant, info))


def _is_supported(variant: Settings, info: ModelInfo, role: str = "plain") -> bool:
    if variant["engine"] not in BUILT_IN:
        return role == "plain"
    settings = {key: variant[key] for key in ("device", "compile", "options") if key in variant}
    setup = Setup(info, variant["precision"], role=role, **settings)
    return not get_unsupported_reason(load_engine_class(variant["engine"]), setup)


def list_refinements(
    variant: Settings, info: ModelInfo, draft: str | Settings | None
) -> dict[str, Settings]:
    """Changes to `variant` that keep its weights, by name. `draft` is a smaller model."""
    refinements: dict[str, Settings] = {}
    if _is_supported(variant, info, "target"):
        is_static = variant.get("options", {}).get("decode") == "static"
        engine = {"engine": "torch", "options": variant["options"]} if is_static else {}
        if draft:
            refinements["draft"] = {"speculate": {"draft": draft, **engine}}
        refinements["ngram"] = {"speculate": "ngram"}
        copy = variant | {"precision": "int4"}
        if copy != variant and _is_supported(copy, info, "draft"):
            refinements["self"] = {"speculate": {"draft": "self", **engine} if engine else "self"}
    threads = variant.get("threads", get_machine().cores) // 2
    if threads and "device" not in variant:
        refinements[f"threads_{threads}"] = {"threads": threads}
    return refinements


def find_sibling(source: str, cache_dir: Path) -> str | None:
    """The smallest model of `source`'s family, if one is known and the user may download it."""
    for pattern, template in SIBLINGS.items():
        if match := re.fullmatch(pattern, source):
            try:
                hub.pin_repository(match.expand(template), "main", cache_dir)
            except UserError:  # it is gated, or the Hub is unreachable
                return None
            return match.expand(template)
    return None


def _list_model_variants(model: Model, cache_dir: Path) -> dict[str, Settings]:
    if Path(model.source).is_absolute():
        pin = hub.read_directory_pin(Path(model.source), cache_dir)
        files = (Path(model.source, name) for name in filter_files(pin.files, "model*.safetensors"))
        headers = (header for file in files for header in read_tensor_headers(file).values())
        pin = replace(pin, parameters=sum(math.prod(header.shape) for header in headers))
    else:
        pin = hub.pin_repository(model.source, model.revision, cache_dir)
    try:
        info = parse_model_info(pin.config | model.overrides, pin.generation)
    except UserError as error:
        raise UserError(f"{model.source}: {error}") from None
    candidates = list_candidates(info, pin.parameters or 0, get_default_device())
    variants = {candidate.name: candidate.variant for candidate in candidates}
    # A sweep cannot wait for its winner, so the likeliest one is refined.
    base = next((one for one in candidates if one.kind == "root"), candidates[0])
    is_trained = model.weights == "pretrained"
    draft = find_sibling(model.source, cache_dir) if is_trained else None
    for name, settings in list_refinements(base.variant, info, draft).items():
        if is_trained or "speculate" not in settings:
            variants[f"{base.name}_{name}"] = base.variant | settings
    return variants


def list_auto_variants(config: Sweep) -> dict[str, Settings]:
    """`variants:` for the models of `config`, each variant limited to those that it supports."""
    cache_dir = config.cache_dir or Path("results", "cache")
    with discard_writes():  # planning pins the models, unless it is a dry run
        by_model = {
            key: _list_model_variants(model, cache_dir) for key, model in config.models.items()
        }
    entries = [(model, *item) for model, own in by_model.items() for item in own.items()]
    variants: dict[str, Settings] = {}
    for model, name, settings in sorted(entries, key=lambda entry: entry[1] != BASELINE):
        models = [key for key, own in by_model.items() if own.get(name) == settings]
        if models[0] == model:  # models may differ in their baseline or their draft
            scope = {"models": models} if len(models) < len(by_model) else {}
            variants[f"{name}_{model}" if name in variants else name] = settings | scope
    return variants
