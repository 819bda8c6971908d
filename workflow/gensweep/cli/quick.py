"""`gensweep quick`: one cell from flags, through the same stages as any sweep."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from gensweep.analysis.document import Document, read_document
from gensweep.core.errors import UserError
from gensweep.core.formatting import escape_controls
from gensweep.plan.options import RunOptions

NAME = "quick"
FLAGS = {
    "source": "model",
    "warmup": "num-warmup-iterations",
    "repeats": "num-profiling-iterations",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    add = parser.add_argument
    add("--model", required=True, help="a Hub id or a directory")
    add("--prompts", required=True, nargs="+", metavar="TEXT", help="prompts; they form one batch")
    add("--max-new-tokens", default="64", metavar="N", help="default: 64")
    add("--device", default="cpu", help="cpu (default), cuda, cuda:N or mps")
    add("--engine", default="torch", help="default: torch; also my_engine.py:MyEngine")
    add("--precision", default="fp32", help="default: fp32")
    add("--threads", default="auto", metavar="N", help="default: the physical cores")
    add("--num-warmup-iterations", default="auto", metavar="N", help="default: until steady")
    add("--num-profiling-iterations", default="auto", metavar="N", help="default: until within 3%%")
    add("--chat-template", action="store_true", help="apply the model's chat template")
    add("--quality", action="store_true", help="also score agreement with the source model")
    add("--trust-remote-code", action="store_true", help="run the code that the model ships")
    add("--allow-pickle", action="store_true", help="load .bin weights, if it has no others")
    add("--json", action="store_true", help="print one JSON object, and all else to stderr")
    parser.epilog = f"It times anew on every call, reuses exports, and writes results/{NAME}/."


def _build_config(args: argparse.Namespace) -> dict[str, Any]:
    variant = {key: getattr(args, key) for key in ("engine", "precision", "device", "threads")}
    workload = {
        "dataset": "prompts",
        "max_new_tokens": args.max_new_tokens,
        "batch_size": len(args.prompts),
        "chat_template": args.chat_template,
    }
    model = {
        "source": args.model,
        "trust_remote_code": args.trust_remote_code,
        "allow_pickle": args.allow_pickle,
    }
    return {
        "name": NAME,
        "models": {Path(args.model).name or "model": model},
        "datasets": {"prompts": {"prompts": args.prompts}},
        "variants": {NAME: variant},
        "workloads": {"prompts": workload},
        "measure": {"warmup": args.num_warmup_iterations, "repeats": args.num_profiling_iterations},
        "quality": args.quality,
        "confirm": False,
    }


def run_command(args: argparse.Namespace) -> int:
    """Run the sweep, and print its texts or its JSON."""
    import yaml

    from gensweep.config.load import validate_flags
    from gensweep.core.machine import has_device

    if not all(prompt.strip() for prompt in args.prompts):
        raise UserError("--prompts: one of them is empty. Remove it.")
    config = validate_flags(_build_config(args), FLAGS)
    if not has_device(config.variants[NAME].device[0]):
        raise UserError(f"--device {args.device}: this machine has no such device. Use cpu.")
    from gensweep.launch.sequential import run_jobs_in_order

    # Beside the results, so that a relative path gives the same cell id on every call.
    Path("results").mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(
        "w", prefix=".quick-", dir="results", encoding="utf-8"
    ) as file:
        yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True), file)
        file.flush()
        options = RunOptions(forced=frozenset(["measure_speed"]))
        if status := run_jobs_in_order(Path(file.name), options):
            return status
    summary = _build_summary(read_document(Path("results", NAME)))
    print(json.dumps(summary) if args.json else escape_controls("\n\n".join(summary["texts"])))
    return 0


def _build_summary(document: Document) -> dict[str, Any]:
    """The cell's columns, after the figures of a script that counts the padded batch's widths."""
    (cell,), (detail,), samples = document["cells"], document["details"], document["samples"]
    calls = zip(samples["phase"], samples["latency_ms"], strict=True)
    average_time = fmean(ms for phase, ms in calls if phase == "timed") / 1000
    width = max(output["tokens"] for output in detail["outputs"])
    return {
        "texts": [output["text"] for output in detail["outputs"]],
        "average_time": average_time,
        "num_input_tokens": max(p["tokens"] for p in document["prompt_sets"][detail["prompt_set"]]),
        "num_output_tokens": width,
        "num_tokens_per_second": width / average_time,
        **cell,
    }
