"""What the conformance suite can see only in a fresh process. Reads a pickled job, writes JSON."""

import json
import pickle
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil

from gensweep.engines import load_engine_class
from gensweep.engines.base import Decoding


def ignore_mark(row=None, tokens=1, at=None):
    pass


def load_engine(name, path, setup):
    engine = load_engine_class(name)()
    engine.load(path, setup)
    return engine


def measure_thread_shares(engine, prompt):
    """Each thread's share of the CPU time spent generating, largest first."""

    def read_cpu_seconds():
        return {t.id: t.user_time + t.system_time for t in psutil.Process().threads()}

    engine.generate([prompt], Decoding(1), ignore_mark)
    before, start = read_cpu_seconds(), time.process_time()
    while time.process_time() - start < 0.4:  # 40 of the kernel's ticks
        engine.generate([prompt], Decoding(1), ignore_mark)
    spent = [seconds - before.get(thread, 0) for thread, seconds in read_cpu_seconds().items()]
    return sorted((seconds / sum(spent) for seconds in spent), reverse=True)


def get_load_error(name, path, setup):
    try:
        load_engine(name, path, setup)
    except Exception as error:
        return repr(error)
    return None


def collect_findings(name, artifacts, damaged, prompts, long_prompt):
    for precision, (path, setup) in artifacts.items():
        engine = load_engine(name, path, setup)
        forced = Decoding(4, force_length=True)
        yield precision, [engine.generate([prompt], forced, ignore_mark)[0] for prompt in prompts]
    path, setup = artifacts["fp32"]
    for threads in (1, 2):
        engine = load_engine(name, path, replace(setup, threads=threads))
        yield f"threads={threads}", (measure_thread_shares(engine, long_prompt), engine.settings())
    yield "modules", [module for module in sys.modules if sys.modules[module] is not None]
    yield "refusals", {damage.name: get_load_error(name, damage, setup) for damage in damaged}


if __name__ == "__main__":
    job, report = map(Path, sys.argv[1:3])
    sys.path += sys.argv[3:]
    found = {}
    for key, value in collect_findings(**pickle.loads(job.read_bytes())):
        found[key] = value
        report.write_text(json.dumps(found))  # what came before a crash is kept
