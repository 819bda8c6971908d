"""A plug-in engine that reports where it runs. Its precision names how it behaves."""

import os
import signal
import sys
from pathlib import Path


class Probe:
    @classmethod
    def export(cls, source, target, setup):
        killed = Path("killed")
        if setup.precision == "hungry" and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)  # as the kernel does past a job's memory
        (target / "weights").write_text(setup.precision)

    def load(self, path, setup):
        pass

    def generate(self, prompts, decoding, mark):
        return [[7] * decoding.max_new_tokens for _ in prompts]

    def settings(self):
        return {
            "cpus": len(os.sched_getaffinity(0)),
            "lock": os.environ["GENSWEEP_LOCK"],
            "prefix": sys.prefix,
        }
