"""Running sweeps as a user would, and reporting ratios with their spread."""

import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from gensweep.analysis.document import Document, read_document
from gensweep.runtime.uv import find_uv

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "results" / "bench"
SMALL, MEDIUM, LARGE = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
SURVEY_ONLY = {"quality": False, "confirm": False}
Cells = dict[tuple[str, str], dict[str, Any]]  # by variant label and workload label


class Skipped(Exception):
    """A benchmark lacks something that it needs."""


def find_public_data(name: str) -> str:
    """A public prompt file from the directory beside the checkout."""
    file = ROOT.parent / "shared" / "data" / name
    if not file.exists():
        raise Skipped(f"../shared/data/{name} is absent")
    return str(file)


def install_environment(name: str, *requirement_lists: list[str]) -> Path:
    """The Python of a peer's environment, with each list installed in turn, and its bytecode."""
    directory = WORK / name
    python = directory / "bin" / "python"
    if not (directory / "installed").exists():
        subprocess.run(
            [find_uv(), "venv", "-q", "--clear", "-p", sys.executable, directory], check=True
        )
        for requirements in requirement_lists:
            install = [find_uv(), "pip", "install", "-q", "--compile-bytecode", "-p", python]
            subprocess.run([*install, *requirements], check=True)
        (directory / "installed").touch()
    return python


def run_gensweep(*arguments: str) -> float:
    """Run a gensweep command, and return its wall seconds. Its output goes to bench.log."""
    WORK.mkdir(parents=True, exist_ok=True)
    with (WORK / "bench.log").open("a") as log:
        start = time.perf_counter()
        command = [sys.executable, "-m", "gensweep", *arguments]
        subprocess.run(command, cwd=WORK, stdout=log, stderr=log, check=True)
        return time.perf_counter() - start


def time_sweep(name: str, config: dict[str, Any], *options: str) -> float:
    """Run a sweep, and return its wall seconds."""
    WORK.mkdir(parents=True, exist_ok=True)
    (WORK / f"{name}.yaml").write_text(json.dumps(config, indent=1))
    return run_gensweep("run", f"{name}.yaml", *options)


def read_results(name: str) -> Document:
    """A sweep's latest results."""
    return read_document(WORK / "results" / name)


def read_cells(name: str) -> Cells:
    """A sweep's cells that ran. A disturbed one is named, since its figure is in doubt."""
    ran = [cell for cell in read_results(name)["cells"] if cell["status"] == "ok"]
    by_label = {(cell["variant_label"], cell["workload_label"]): cell for cell in ran}
    for labels in (labels for labels, cell in by_label.items() if cell["disturbed"]):
        print(f"  disturbed: {name}, {', '.join(labels)}")
    return by_label


def time_alternating(name: str, config: dict[str, Any], rounds: int) -> list[Cells]:
    """Each round times every variant once, in a fresh process, so the variants take turns."""
    found = []
    for _ in range(rounds):
        time_sweep(name, {**config, **SURVEY_ONLY}, "--fresh")
        found.append(read_cells(name))
    return found


def format_spread(values: Sequence[float], digits: int = 2) -> str:
    """The geometric mean, and the range over rounds."""
    mean, low, high = (
        f"{v:.{digits}f}" for v in (geometric_mean(values), min(values), max(values))
    )
    return f"{mean} ({low} to {high}, n={len(values)})" if len(values) > 1 else mean


def report(what: str, figures: str) -> None:
    """Print one line of results, and keep it in figures.txt."""
    print(f"{what}: {figures}", flush=True)
    with (WORK / "figures.txt").open("a") as file:
        print(f"{what}: {figures}", file=file)
