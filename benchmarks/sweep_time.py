"""How soon a 12-cell transformers sweep ends, against optimum-benchmark; and 4 more cells."""

import os
import shutil
import subprocess
import time
from itertools import product
from pathlib import Path

from benchmarks.harness import (
    ROOT,
    SMALL,
    SURVEY_ONLY,
    WORK,
    format_spread,
    install_environment,
    read_cells,
    report,
    time_sweep,
)
from gensweep.core.machine import count_physical_cores
from gensweep.core.variables import PRIVACY_VARIABLES

DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
PROMPT_TOKENS, ADDED, NEW_TOKENS = [24, 56, 112], 80, [12, 28]
PEER = """
torch==2.13.0 optimum-benchmark==0.6.0 transformers==4.57.6 datasets==4.0.0
huggingface-hub<1 accelerate<1.12
"""


def install_peer() -> Path:
    """optimum-benchmark needs older libraries than ours, so it gets an environment of its own."""
    return install_environment("peer", PEER.split())


def _time_peer(dtypes: list[str], prompt_tokens: list[int]) -> float:
    points = [",".join(map(str, cell)) for cell in product(dtypes, prompt_tokens, NEW_TOKENS)]
    command = [install_peer(), ROOT / "benchmarks" / "optimum_peer.py", SMALL]
    with (WORK / "bench.log").open("a") as log:
        start = time.perf_counter()
        environment = {
            **os.environ,
            **PRIVACY_VARIABLES,
            "OMP_NUM_THREADS": str(count_physical_cores()),
        }
        subprocess.run(
            [*command, *points], cwd=WORK, env=environment, stdout=log, stderr=log, check=True
        )
        return time.perf_counter() - start


def _time_gensweep() -> tuple[float, float]:
    """From an empty cache, exports included; and then with one more prompt length."""
    shutil.rmtree(WORK / "empty-cache", ignore_errors=True)
    seconds = []
    for prompt_tokens in (PROMPT_TOKENS, [*PROMPT_TOKENS, ADDED]):
        config = {
            "cache_dir": "empty-cache",
            "models": {"smol": SMALL},
            "variants": {"torch": {"engine": "torch", "precision": list(DTYPES)}},
            "workloads": {"grid": {"prompt_tokens": prompt_tokens, "new_tokens": NEW_TOKENS}},
        }
        seconds.append(time_sweep("twelve", config | SURVEY_ONLY))
    widest = max(
        c["tokens_per_s_high"] / c["tokens_per_s"] - 1 for c in read_cells("twelve").values()
    )
    report(
        "gensweep, 12 cells, then 4 more",
        f"{seconds[0]:.0f} s, {seconds[1]:.0f} s; widest interval ±{widest:.1%}",
    )
    return seconds[0], seconds[1]


def main() -> None:
    install_peer()
    ours = [_time_gensweep()]
    twelve_s = _time_peer(list(DTYPES.values()), PROMPT_TOKENS)
    ours.append(_time_gensweep())
    report("optimum-benchmark, 12 cells", f"{twelve_s:.0f} s")
    report("12-cell sweep, times sooner", format_spread([twelve_s / first for first, _ in ours]))
