"""The pipeline's own cost: a run with nothing to do, and the report, at 10 and 5,000 cells."""

import os
import shutil
import subprocess
import sys
import time

from benchmarks.harness import (
    ROOT,
    SMALL,
    SURVEY_ONLY,
    WORK,
    format_spread,
    report,
    run_gensweep,
    time_sweep,
)

SIZES = {10: (2, 5, 1), 5000: (10, 25, 20)}  # variants, prompt lengths and output lengths


def _report_cost(name: str) -> str:
    """Seconds, and the largest process's memory, of a run that has only the results to redo."""
    shutil.rmtree(WORK / "results" / name)
    command = [sys.executable, "-m", "gensweep", "run", f"{name}.yaml"]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=WORK, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1000:.0f} MB"


def main() -> None:
    engine = f"{ROOT / 'benchmarks' / 'counting_engine.py'}:Counting"
    for size, (variants, prompts, outputs) in SIZES.items():
        name = f"cells-{size}"
        lengths = {
            "prompt_tokens": list(range(8, 8 + prompts)),
            "new_tokens": list(range(32, 32 + outputs)),
        }
        config = {
            "models": {"smol": SMALL},
            "variants": {"count": {"engine": engine, "options": {"n": list(range(variants))}}},
            "workloads": {"grid": lengths},
            "measure": {"warmup": 1, "repeats": 5, "max_other_load": 1000},
        }
        time_sweep(name, config | SURVEY_ONLY)
        report(
            f"{size} cells, nothing to do, s",
            format_spread([run_gensweep("run", f"{name}.yaml") for _ in range(3)], 1),
        )
        report(f"{size} cells, results and report", _report_cost(name))
        report(f"{size} cells, compare", f"{_compare_s(name):.1f} s")


def _compare_s(name: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "gensweep", "compare", f"results/{name}", f"results/{name}"]
    subprocess.run(command, cwd=WORK, stdout=subprocess.DEVNULL, check=False)
    return time.perf_counter() - start
