"""The recommended variant of SmolLM2-135M against plain transformers, at 128 + 64 tokens."""

from benchmarks.harness import SMALL, read_cells, report, time_sweep
from gensweep.report.summary import describe_confirmation


def main() -> None:
    engines = ["onnxruntime", "openvino", "ctranslate2", "llamacpp"]
    config = {
        "models": {"smol": SMALL},
        "variants": {
            "transformers": {"engine": "torch"},
            "int8": {"engine": engines, "precision": "int8"},
        },
        "workloads": {"grid": {"prompt_tokens": 128, "new_tokens": 64}},
        "measure": {"max_seconds": 15},
    }
    time_sweep("best", config, "--fresh")
    for (label, _), cell in read_cells("best").items():
        interval = f", in paired rounds {describe_confirmation(cell)}" if cell["verdict"] else ""
        report(
            f"135M, {label}{', recommended' * cell['recommended']}",
            f"{cell['speedup']:.2f}×{interval}, {cell['tokens_per_s']:.1f} tok/s, decode "
            f"{cell['decode_tokens_per_s']:.1f}, top-1 {cell['top1_agreement']:.3f} "
            f"({cell['quality_gate']}), {cell['bandwidth_share']:.0%} of bandwidth",
        )
