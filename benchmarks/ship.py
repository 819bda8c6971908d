"""Is a shipped directory's `generate` within 5% of the speed that its sweep reported?"""

import json
import re
import shlex
import shutil
import subprocess
from statistics import fmean, geometric_mean

from benchmarks.harness import (
    SMALL,
    SURVEY_ONLY,
    WORK,
    format_spread,
    read_cells,
    report,
    run_gensweep,
    time_sweep,
)
from gensweep.runtime.uv import run_uv

PROMPTS = ["Explain how a refrigerator keeps food cold.", "Write a story about a lighthouse."]
ROUNDS = 3
TOLERANCE = 0.05
TIME_GENERATE = """
import json, sys, time
from run import generate

prompts, seconds = json.loads(sys.argv[1]), []
for _ in range(9):
    start = time.perf_counter()
    generate(prompts)
    seconds.append(time.perf_counter() - start)
print(json.dumps(seconds[1:]))
"""


def main(engine: str = "onnxruntime") -> None:
    """`ship:ENGINE` times another engine at int8."""
    name, directory = f"ship-{engine}", WORK / f"shipped-{engine}"
    config = {
        "models": {"small": SMALL},
        "datasets": {"own": {"prompts": PROMPTS}},
        "variants": {"v": {"engine": engine, "precision": "int8"}},
        "workloads": {"w": {"dataset": "own", "max_new_tokens": 32}},
        "measure": {"warmup": 2, "repeats": 3},
    }
    time_sweep(name, config | SURVEY_ONLY, "--fresh")
    shutil.rmtree(directory, ignore_errors=True)
    run_gensweep("ship", f"results/{name}", "-o", str(directory))
    for command in re.findall(r"(?m)^uv (.*)", (directory / "README.md").read_text()):
        run_uv(shlex.split(command), directory)
    command = [directory / ".venv/bin/python", "-c", TIME_GENERATE, json.dumps(PROMPTS)]
    ratios = []
    for _ in range(ROUNDS):  # alternating, since the machine drifts
        passes_s = json.loads(subprocess.check_output(command, cwd=directory))
        time_sweep(name, config | SURVEY_ONLY, "--fresh")
        cell = read_cells(name)["v", "w"]
        # From texts to texts, so tokenizing and the pipes count, which the sweep leaves out.
        ratios.append(cell["output_tokens"] / fmean(passes_s) / cell["tokens_per_s"])
    is_within = abs(geometric_mean(ratios) - 1) <= TOLERANCE
    report(
        f"shipped {engine} int8 ÷ the reported {cell['tokens_per_s']:.0f} tok/s",
        f"{format_spread(ratios, 3)}, {'within' if is_within else 'outside'} {TOLERANCE:.0%}",
    )
