"""Speculative decoding against the fastest plain decoding at the same precision."""

from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from benchmarks.harness import LARGE, MEDIUM, SMALL, find_public_data, report, time_alternating
from benchmarks.interleaved import time_interleaved
from gensweep.analysis.speed import compute_decode_rate
from gensweep.core.records import Call
from gensweep.measure.rate import compute_tokens_per_s

NEW_TOKENS = 128
FILES = {"chat": "mt_bench/question.jsonl", "code": "humaneval/HumanEval.jsonl.gz"}
DRAFTED = {"draft": {"draft": SMALL}}
USELESS = {"draft": {"source": SMALL, "weights": "random"}, "ngram": False}


class Part(NamedTuple):
    """A target, and the ways in which it speculates."""

    model: str
    precision: str
    ways: dict[str, Any]
    engine: str = "onnxruntime"
    prompts: int = 8


PARTS = {
    "360M": Part(MEDIUM, "fp32", {**DRAFTED, "self": "self", "useless": USELESS}),
    "360M-torch": Part(MEDIUM, "bf16", {"self": "self"}, engine="torch"),
    "1.7B-int8": Part(LARGE, "int8", DRAFTED),
    "1.7B": Part(LARGE, "fp32", DRAFTED, prompts=4),
}


def _find_fastest_engine(part: str, model: str, precision: str) -> str:
    """Plain decoding's rate hardly depends on the text, so one short prompt picks the peer."""
    engines = ["onnxruntime", "llamacpp"]
    if precision == "fp32":
        engines += ["openvino", "ctranslate2", "torch"] if model == MEDIUM else []
    config = {
        "models": {"model": model},
        "variants": {engine: {"engine": engine, "precision": precision} for engine in engines},
        "workloads": {"grid": {"prompt_tokens": 64, "new_tokens": 24}},
        "measure": {"warmup": 1, "repeats": 2},
    }
    (cells,) = time_alternating(f"plain-{part}", config, 1)
    rates = {engine: round(cell["decode_tokens_per_s"], 1) for (engine, _), cell in cells.items()}
    report(f"{part} {precision}, plain decode rates", str(rates))
    return max(rates, key=lambda engine: rates[engine])


def _run(part: str) -> None:
    model, precision, ways, own, prompts = PARTS[part]
    datasets = {
        k: {"path": find_public_data(v), "sample": prompts, "seed": 2} for k, v in FILES.items()
    }
    target = {"engine": own, "precision": precision}
    # A draft must beat every engine's plain decoding; the other ways, their own target's.
    peers = {
        way: _find_fastest_engine(part, model, precision) if way == "draft" else own for way in ways
    }
    config = {
        "models": {"model": model},
        "datasets": datasets,
        "variants": {
            **{engine: {**target, "engine": engine} for engine in peers.values()},
            **{name: {**target, "speculate": way} for name, way in ways.items()},
        },
        "workloads": {name: {"dataset": name, "max_new_tokens": NEW_TOKENS} for name in FILES},
    }
    calls, settings = time_interleaved(f"speculation-{part}", config)
    for name in ways:
        costs = {key: ms for key, ms in settings[name].items() if key.endswith("_ms")}
        report(f"{part} {precision}, {name}, step costs", str(costs))
    for (name, peer), workload in product(peers.items(), FILES):
        ours, theirs = calls[name, workload], calls[peer, workload]
        counts = sum((Counter(call.speculation) for call in ours), Counter())
        report(
            f"{part} {precision}, {name}, {workload}, against {peer}",
            f"decode {_format_ratio(compute_decode_rate, ours, theirs)}, "
            f"whole call {_format_ratio(compute_tokens_per_s, ours, theirs)}; "
            f"{compute_decode_rate(ours):.1f} against {compute_decode_rate(theirs):.1f} tok/s, "
            f"acceptance {counts['accepted'] / max(1, counts['proposed']):.2f}, "
            f"{sum(call.tokens for call in ours) / counts['steps']:.2f} tokens a step",
        )


def _format_ratio(rate: Callable[[list[Call]], Any], ours: list[Call], theirs: list[Call]) -> str:
    """Over all prompts, with the range of the call-by-call ratios."""
    each = [rate([a]) / rate([b]) for a, b in zip(ours, theirs, strict=True)]
    return f"{rate(ours) / rate(theirs):.2f} ({min(each):.2f} to {max(each):.2f}, n={len(each)})"


def main(*parts: str) -> None:
    for part in parts or PARTS:
        _run(part)
