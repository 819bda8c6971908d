"""Each command and stage on a small input, and on one about ten times larger."""

from typing import Any

from benchmarks.harness import (
    LARGE,
    SMALL,
    SURVEY_ONLY,
    read_cells,
    report,
    run_gensweep,
    time_sweep,
)

INT8 = {"engine": "onnxruntime", "precision": "int8"}
ONCE = {"warmup": 1, "repeats": 1}


def _build_config(
    variants: dict[str, Any], prompt_tokens: list[int], **more: Any
) -> dict[str, Any]:
    workloads = {"grid": {"prompt_tokens": prompt_tokens, "new_tokens": 16}}
    config = {"models": {"smol": SMALL}, "variants": variants, "workloads": workloads}
    return config | {"measure": ONCE} | SURVEY_ONLY | more


def _measure_added_seconds(config: dict[str, Any], **stage: Any) -> float:
    """What turning one stage on adds to a sweep that has just been timed."""
    time_sweep("stages", config, "--fresh")
    return time_sweep("stages", config | stage)


def main() -> None:
    quick = ["quick", "--model", SMALL, "--engine", "onnxruntime", "--precision", "int8", "--json"]
    run_gensweep(*quick, "--prompts", "Export first.", "--max-new-tokens", "1")
    for count in (1, 10):
        prompts = [f"Count down from {10 + n}:" for n in range(count)]
        report(f"quick, {count} prompts", f"{run_gensweep(*quick, '--prompts', *prompts):.1f} s")

    pair = {"int8": INT8, "int4": {**INT8, "precision": "int4"}}
    for count in (1, 10):
        seconds = _measure_added_seconds(
            _build_config(pair, list(range(16, 16 + count))), confirm=True
        )
        report(f"confirm, {count} workload points", f"{seconds:.1f} s")

    for positions in (400, 4000):
        # A gate at the artifact's own agreement never settles, so every position is scored.
        gate = {"max_positions": positions, "min_top1": 0.968}
        seconds = _measure_added_seconds(_build_config({"int8": INT8}, [16]), quality=gate)
        scored = read_cells("stages")["int8", "grid"]["quality_positions"]
        report(f"judging {scored} positions", f"{seconds:.1f} s")

    for model in (SMALL, LARGE):
        time_sweep("stages", _build_config({"int8": INT8}, [16], models={"model": model}))
        report(
            f"export of {model} to int8",
            f"{read_cells('stages')['int8', 'grid']['export_s']:.1f} s",
        )
