"""The winner of `gensweep tune` against the best off-the-shelf variant, on unseen prompts."""

from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from benchmarks.harness import (
    LARGE,
    MEDIUM,
    SMALL,
    WORK,
    find_public_data,
    read_cells,
    report,
    run_gensweep,
    time_sweep,
)
from benchmarks.interleaved import time_interleaved
from benchmarks.speculation import FILES, NEW_TOKENS
from gensweep.config.candidates import CPU_PRECISIONS, Settings
from gensweep.config.dataset import Dataset
from gensweep.measure.rate import compute_tokens_per_s
from gensweep.report.summary import describe_confirmation
from gensweep.search.prompts import split_prompts
from gensweep.search.sweeps import WINNER_FILE

PROMPT_COUNT = 8
TARGETS = {"chat": 1.5, "code": 2.0}
OFF_THE_SHELF = {
    "onnxruntime": {"engine": "onnxruntime", "precision": "int8"},
    "llamacpp": {"engine": "llamacpp", "precision": "q8_0"},
    "openvino": {"engine": "openvino", "precision": "int8"},
}


class Part(NamedTuple):
    """A model, and the budget of each of its two searches."""

    model: str
    budget: str


PARTS = {"135M": Part(SMALL, "15m"), "360M": Part(MEDIUM, "30m"), "1.7B": Part(LARGE, "1h")}
DEFAULT_PARTS = ("360M", "1.7B")


def _search_winner(name: str, part: Part, prompts: Path) -> tuple[str, Settings]:
    flags = ["--model", part.model, "--prompts", str(prompts), "--budget", part.budget]
    flags += ["--max-new-tokens", str(NEW_TOKENS), "--device", "cpu", "--name", name]
    seconds = run_gensweep("tune", *flags)
    winner = next(cell["variant"] for cell in read_cells(name).values() if cell["recommended"])
    report(f"{name}, search", f"{winner}, after {seconds:.0f} s of a budget of {part.budget}")
    config = yaml.safe_load((WORK / "results" / name / WINNER_FILE).read_bytes())
    return winner, config["variants"][winner]


def _find_best_peer(name: str, config: dict[str, Any]) -> str | None:
    """The fastest that passes the gate: by paired rounds, among the variants that got them."""
    time_sweep(f"{name}-peers", config | {"variants": OFF_THE_SHELF}, "--fresh")
    cells = {cell["variant"]: cell for cell in read_cells(f"{name}-peers").values()}
    figures = (f"{key} {c['tokens_per_s']:.1f} ({c['quality_gate']})" for key, c in cells.items())
    report(f"{name}, off the shelf, tok/s", ", ".join(figures))
    speedups = {
        key: cell["confirmed_speedup"] or float(cell["baseline"] or cell["recommended"])
        for key, cell in cells.items()
        if cell["quality_gate"] == "pass"
    }
    return max(speedups, key=lambda key: speedups[key], default=None)


def list_technique_steps(peer: Settings, winner: Settings) -> dict[str, Settings]:
    """Variants from `peer` to `winner`, each with one more technique, by that technique."""
    usual_precision = CPU_PRECISIONS.get(winner["engine"], ["fp32"])[0]
    variant = {"engine": winner["engine"], "precision": usual_precision}
    steps = {"peer": peer, "engine": variant}
    for key in (key for key in winner if key != "engine"):
        steps[key] = variant = variant | {key: winner[key]}
    changed = {name: one for (_, last), (name, one) in pairwise(steps.items()) if one != last}
    return {"peer": peer} | changed


def _run(part: str, workload: str) -> None:
    name = f"tune-{part}-{workload}"
    split = split_prompts(Dataset(path=Path(find_public_data(FILES[workload]))))
    seen_file, unseen_file = WORK / f"{name}-seen.jsonl", WORK / f"{name}-unseen.jsonl"
    WORK.mkdir(parents=True, exist_ok=True)
    seen_file.write_bytes(split.search)
    unseen_file.write_bytes(split.held_out)
    winner_name, winner = _search_winner(name, PARTS[part], seen_file)
    config = {
        "models": {"model": PARTS[part].model},
        "datasets": {workload: {"path": str(unseen_file), "sample": PROMPT_COUNT}},
        "workloads": {workload: {"dataset": workload, "max_new_tokens": NEW_TOKENS}},
        "measure": {"max_seconds": 15},
    }
    if not (peer_name := _find_best_peer(name, config)):
        report(name, "no off-the-shelf variant passes the gate")
        return
    peer, target = OFF_THE_SHELF[peer_name], TARGETS[workload]
    if winner == peer:
        report(name, f"the winner is {peer_name} off the shelf; the goal of {target}× is missed")
        return

    time_sweep(f"{name}-paired", config | {"variants": {"peer": peer, "winner": winner}})
    cell = read_cells(f"{name}-paired")["winner", workload]
    is_met = cell["quality_gate"] == "pass" and (cell["confirmed_speedup"] or 0) >= target
    report(
        f"{name}, {winner_name} against {peer_name}",
        f"whole call {describe_confirmation(cell) or 'not confirmed'}, "
        f"{cell['tokens_per_s']:.1f} tok/s, top-1 {cell['top1_agreement']:.3f} "
        f"({cell['quality_gate']}); the goal of {target}× is {'met' if is_met else 'missed'}",
    )

    steps = list_technique_steps(peer, winner)
    calls, _ = time_interleaved(f"{name}-techniques", config | {"variants": steps})
    rates = {technique: compute_tokens_per_s(calls[technique, workload]) for technique in steps}
    gains = (f"{step} {rates[step] / rates[last]:.2f}×" for last, step in pairwise(rates))
    report(f"{name}, each technique's factor, alternating call by call", ", ".join(gains))


def main(*parts: str) -> None:
    for part in parts or DEFAULT_PARTS:
        for workload in FILES:
            _run(part, workload)
