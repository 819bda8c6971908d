"""`decode: static` beside transformers' eager and compiled `generate`, at 128 + 128 tokens."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from benchmarks.harness import WORK, Skipped, report
from benchmarks.interleaved import plan_exported
from gensweep.analysis.speed import compute_tpot_s, get_ttft_s
from gensweep.config.sweep import Measure
from gensweep.core.gpu import find_gpu
from gensweep.measure.bandwidth import measure_bandwidth_mb_per_s
from gensweep.measure.caller import Caller
from gensweep.measure.rate import compute_tokens_per_s
from gensweep.measure.readiness import load_batches
from gensweep.runtime.worker_process import Worker
from gensweep.specs.cells import CellMetadata
from gensweep.specs.job import Job
from gensweep.specs.targets import Export
from gensweep.store.cache import read_record

LLAMA_3 = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "eos_token_id": 128001,
}
SHAPES = {
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "tie_word_embeddings": False,
    },
}
PLAIN = {"engine": "torch", "device": "cuda", "precision": "bf16", "threads": 1}
STATIC = PLAIN | {"options": {"decode": "static"}}
VARIANTS = {
    "generate": PLAIN,
    "generate, compiled": PLAIN | {"compile": True},
    "static": STATIC,
    "static, compiled": STATIC | {"compile": True},
    **{
        f"static, compiled, {precision}": STATIC | {"compile": True, "precision": precision}
        for precision in ("fp8", "int8", "int4")
    },
}
WARMUP_CALLS, ROUNDS = 2, 3
OVERHEAD_MB = 4000  # per process: its context, and the KV cache and prefill of batch 32


def _time_together(runners: list[list[CellMetadata]], bandwidth_mb_per_s: float) -> None:
    """Load and compile side by side. Then time one call at a time, in alternating order."""
    job = Job(WORK / "bench.log", sys.stderr, WORK, [])

    def prepare(worker: Worker, listings: list[CellMetadata]) -> list[tuple[CellMetadata, Caller]]:
        worker.load()
        callers = [
            Caller(worker, load_batches(one.cell.trial, worker.runner), Measure())
            for one in listings
        ]
        for caller in callers * WARMUP_CALLS:
            caller(0)
        return list(zip(listings, callers, strict=True))

    with ExitStack() as stack, ThreadPoolExecutor(len(runners)) as pool:
        workers = [stack.enter_context(Worker(one[0].cell.runner, job)) for one in runners]
        cells = [cell for prepared in pool.map(prepare, workers, runners) for cell in prepared]
        calls = {listing.cell.id: [] for listing, _ in cells}
        for number in range(ROUNDS):
            for listing, caller in cells[:: -1 if number % 2 else 1]:
                calls[listing.cell.id].append(caller(0))
    for listing, caller in cells:
        own, target = calls[listing.cell.id], listing.cell.runner.target
        assert not any(call.compiled for call in own)
        step_s = median(compute_tpot_s(call.sequences[0]) for call in own)
        share = read_record(target.entry, Export).step_mb / step_s / bandwidth_mb_per_s
        ttft_s = median(get_ttft_s(call.sequences[0]) for call in own)
        rates = [compute_tokens_per_s([call]) for call in own]
        report(
            "{model}, {workload_label}, {variant}".format(**listing.columns),
            f"{compute_tokens_per_s(own):.0f} tok/s ({min(rates):.0f} to {max(rates):.0f}), "
            f"first token {1000 * ttft_s:.1f} ms, {1000 * step_s:.2f} ms a step, "
            f"{share:.0%} of bandwidth, {caller.monitor.peak_vram_mb:.0f} MB",
        )


def main(*sizes: str) -> None:
    if not (gpu := find_gpu("cuda")):
        raise Skipped("there is no NVIDIA GPU")
    models = {}
    for size in sizes or SHAPES:
        (WORK / size).mkdir(parents=True, exist_ok=True)
        (WORK / size / "config.json").write_text(json.dumps(LLAMA_3 | SHAPES[size]))
        models[size] = {"source": size, "weights": "random"}
    grid = {"prompt_tokens": 128, "new_tokens": 128, "batch_size": [32, 1]}
    config = {"models": models, "variants": VARIANTS, "workloads": {"grid": grid}}
    runners: dict[tuple[str, str], list[CellMetadata]] = {}
    for listing in plan_exported("gpu", config):
        runners.setdefault((listing.columns["model"], listing.columns["variant"]), []).append(
            listing
        )
    bandwidth_mb_per_s = measure_bandwidth_mb_per_s(WORK / "results" / "cache", "cuda")
    report(f"{gpu.name}, copy bandwidth", f"{bandwidth_mb_per_s / 1000:.0f} GB/s")
    group, used_mb = [], 0.0
    for listings in runners.values():
        size_mb = OVERHEAD_MB + read_record(listings[0].cell.runner.target.entry, Export).size_mb
        if group and used_mb + size_mb > gpu.memory_mb:
            _time_together(group, bandwidth_mb_per_s)
            group, used_mb = [], 0.0
        group, used_mb = [*group, listings], used_mb + size_mb
    _time_together(group, bandwidth_mb_per_s)
