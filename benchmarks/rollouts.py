"""Spider rollouts on flan-t5-small with 4 beams, against transformers fp32 one by one."""

from typing import Any

from benchmarks.harness import (
    find_public_data,
    format_spread,
    read_cells,
    report,
    time_alternating,
    time_sweep,
)

ROUNDS = 3


def _build_config(sample: int, seed: int) -> dict[str, Any]:
    files = {
        "path": find_public_data("spider/dev.json"),
        "schemas": find_public_data("spider/tables.json"),
    }
    asked = {"dataset": "spider", "num_beams": 4, "max_new_tokens": 64, "max_input_tokens": 512}
    source = "google/flan-t5-small"
    return {
        # Two names for one model let the peer run one by one, and only so.
        "models": {"peer": source, "ours": source},
        "datasets": {"spider": {**files, "sample": sample, "seed": seed}},
        "variants": {
            "transformers": {"engine": "torch", "models": ["peer"]},
            "ct2": {"engine": "ctranslate2", "precision": ["fp32", "int8"], "models": ["ours"]},
        },
        "workloads": {
            "single": {**asked, "models": ["peer"]},
            "bulk": {
                **asked,
                "batch_size": [8, 16, 32],
                "objective": "throughput",
                "models": ["ours"],
            },
        },
        "measure": {"warmup": 1, "repeats": 1},
        "confirm": False,
    }


def main() -> None:
    time_sweep("rollouts", _build_config(sample=128, seed=42))
    full = read_cells("rollouts")
    for (variant, workload), cell in full.items():
        report(
            f"128 Spider records, {variant}, {workload}",
            f"{cell['requests_per_s']:.2f} rollouts/s, {cell['new_tokens']:.1f} tokens each, "
            f"top-1 {cell['top1_agreement']:.3f} ({cell['quality_gate']})",
        )
    best = next(c for c in full.values() if c["recommended"] and c["model"] == "ours")

    held_out = _build_config(sample=32, seed=7)
    held_out["variants"]["ct2"]["precision"] = best["precision"]
    held_out["workloads"]["bulk"]["batch_size"] = best["batch_size"]
    rounds = [
        (r["ct2", "bulk"], r["transformers", "single"])
        for r in time_alternating("held-out", held_out, ROUNDS)
    ]
    for column in ("requests_per_s", "tokens_per_s"):
        ratios = [ours[column] / peer[column] for ours, peer in rounds]
        report(
            f"32 other records, {best['precision']} at batch {best['batch_size']}, {column} ratio",
            format_spread(ratios),
        )
