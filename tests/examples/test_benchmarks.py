"""Benchmarks are too slow for the suite, but must not fall behind the library's names."""

import subprocess
import sys

from gensweep.core.paths import PIPELINE

IMPORT_ALL = """
from importlib import import_module
from benchmarks.__main__ import NAMES
print(sum(callable(import_module(f"benchmarks.{name}").main) for name in NAMES), len(NAMES))
"""


def test_every_benchmark_imports():
    output = subprocess.check_output([sys.executable, "-c", IMPORT_ALL], cwd=PIPELINE)
    imported_count, name_count = map(int, output.split())
    assert imported_count == name_count > 0
