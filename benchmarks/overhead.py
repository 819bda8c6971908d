"""Our reported tokens/s against a bare loop over each engine, and against llama-bench."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks import bare
from benchmarks.harness import ROOT, SMALL, format_spread, read_results, report, time_alternating
from gensweep.core.variables import build_engine_variables
from gensweep.engines.openvino.engine import _build_properties
from gensweep.runtime.selector import EnvironmentRequest, EnvironmentSelector
from gensweep.specs.targets import Export
from gensweep.store.cache import read_record

ROUNDS = 5
PRECISIONS = {"torch": "fp32", "onnxruntime": "int8", "openvino": "int8", "ctranslate2": "int8"}


def _read_output(command: list[str], threads: int) -> str:
    environment = {**os.environ, **build_engine_variables(threads)}
    return subprocess.check_output(
        command, cwd=ROOT, env=environment, stderr=subprocess.DEVNULL, text=True
    )


def _time_peer(engine: str, artifact: str, threads: int) -> float:
    if engine != "llamacpp":
        python = EnvironmentSelector().select(EnvironmentRequest((engine,))).python
        setup = read_record(Path(artifact).parent, Export).setup
        properties = json.dumps(_build_properties(setup) if engine == "openvino" else {})
        arguments = [engine, artifact, str(threads), properties]
        command = [python or sys.executable, "-m", "benchmarks.bare", *arguments]
        return float(_read_output(command, threads).splitlines()[-1])
    steps = bare.NEW_TOKENS - 1  # the first token comes from the prefill
    options = f"-p 0 -n 0 -pg {bare.PROMPT_TOKENS},{steps} -r {bare.CALLS} -t {threads} -o json"
    model = str(next(Path(artifact).glob("*.gguf")))
    (run,) = json.loads(_read_output(["llama-bench", "-m", model, *options.split()], threads))
    return float(bare.NEW_TOKENS / (run["avg_ns"] / 1e9))


def main(*engines: str) -> None:
    precisions = PRECISIONS | ({"llamacpp": "int8"} if shutil.which("llama-bench") else {})
    for engine in engines or precisions:
        config = {
            "models": {"smol": SMALL},
            "variants": {engine: {"engine": engine, "precision": precisions[engine]}},
            "workloads": {
                "grid": {"prompt_tokens": bare.PROMPT_TOKENS, "new_tokens": bare.NEW_TOKENS}
            },
            "measure": {"warmup": bare.WARMUPS, "repeats": bare.CALLS},
        }
        ratios = []
        for _ in range(ROUNDS):
            cell = time_alternating("overhead", config, 1)[0][engine, "grid"]
            artifact = read_results("overhead")["details"][0]["artifact"]
            ratios.append(cell["tokens_per_s"] / _time_peer(engine, artifact, cell["threads"]))
        peer = "llama-bench" if engine == "llamacpp" else "a bare loop"
        report(f"{engine} {precisions[engine]}, ours ÷ {peer}", format_spread(ratios, 3))
