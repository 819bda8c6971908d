"""A plug-in engine that starts at once, keeps a journal, and misbehaves when told to.

$TOY/faults.json lists rules such as {"at": "generate", "prompt": 16, "do": "raise_segfault"}.
A rule applies where all its other keys match. Unlike options, rules change no cache key.
"""

import ctypes
import json
import mmap
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

SHIFT = 0  # tests edit this line, as a user would edit their engine
SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


def log_event(**event):
    with Path(os.environ["TOY"], "journal").open("a") as journal:
        print(json.dumps({"pid": os.getpid(), "time": time.time(), **event}), file=journal)


def allocate_resident(megabytes):
    block = mmap.mmap(-1, megabytes * 10**6, flags=mmap.MAP_PRIVATE)
    for index in range(0, len(block), mmap.PAGESIZE):
        block[index] = 1
    return block


def read_supervisor_activity():
    """The job's and Snakemake's CPU seconds so far, and how often the job has been woken."""
    parents = psutil.Process().parents()
    snakemake = next(p for p in parents if "gensweep.launch.snakemake_main" in p.cmdline())
    cpu_s = sum(sum(process.cpu_times()[:2]) for process in (parents[0], snakemake))
    return cpu_s, sum(parents[0].num_ctx_switches())


class Faults:
    kept = None

    @staticmethod
    def raise_segfault():
        ctypes.string_at(0)

    @staticmethod
    def kill_self():  # as the kernel does when memory runs out
        os.kill(os.getpid(), signal.SIGKILL)

    @staticmethod
    def exhaust_memory():
        bytearray(2**60)

    @staticmethod
    def sleep_forever():
        time.sleep(600)

    @staticmethod
    def raise_error():
        raise RuntimeError("the toy broke")

    @staticmethod
    def print_environment():
        print(dict(os.environ), flush=True)

    @staticmethod
    def start_children():
        log_event(at="child", child=subprocess.Popen(SLEEP).pid)
        if not (child := os.fork()):
            time.sleep(600)
            os._exit(0)
        log_event(at="child", child=child)

    @staticmethod
    def edit_self():
        with Path(__file__).open("a") as source:
            source.write("SHIFT = 2\n")

    @staticmethod
    def edit_weights():  # as a training job that saves a checkpoint would
        file = Path(os.environ["TOY"], "model", "model.safetensors")
        file.write_bytes(file.read_bytes()[:-1] + b"!")

    @staticmethod
    def hold_memory_in_a_child():
        script = "held = b'x' * 200_000_000; print(flush=True); input()"
        Faults.kept = subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1)
        Faults.kept.stdout.readline()

    @classmethod
    def stop_once(cls):  # as by Ctrl-Z and fg, in the first call after the warm-up
        cls.kept = (cls.kept or 0) + 1
        if cls.kept == 2:
            pid = os.getpid()
            subprocess.run(f"kill -STOP {pid}; sleep 1; kill -CONT {pid}", shell=True, check=True)

    @staticmethod
    def allocate_briefly():
        allocate_resident(200).close()

    @classmethod
    def allocate_permanently(cls):  # like an arena, which never shrinks
        cls.kept = cls.kept or allocate_resident(200)

    @staticmethod
    def sleep_briefly():
        time.sleep(0.3)

    @staticmethod
    def watch_supervisors():
        time.sleep(0.2)  # the job may not have gone to sleep yet
        before = read_supervisor_activity()
        time.sleep(1)
        after = read_supervisor_activity()
        log_event(at="watched", cpu_s=after[0] - before[0], wakings=after[1] - before[1])


def run_step(**event):
    log_event(**event)
    for rule in json.loads(Path(os.environ["TOY"], "faults.json").read_bytes()):
        if all(event.get(key) == value for key, value in rule.items() if key != "do"):
            getattr(Faults, rule["do"])()


class Toy:
    @classmethod
    def export(cls, source, target, setup):
        run_step(at="export", precision=setup.precision)
        (target / "weights").write_bytes((source / "model.safetensors").read_bytes())

    def load(self, path, setup):
        self.precision = setup.precision
        run_step(at="load", precision=setup.precision)
        self.seed = sum((path / "weights").read_bytes()[-64:]) + SHIFT

    def generate(self, prompts, decoding, mark):
        run_step(at="generate", precision=self.precision, prompt=len(prompts[0]))
        time.sleep(0.01)
        log_event(at="generated")
        steps = range(decoding.max_new_tokens)
        return [[3 + (self.seed + sum(prompt) * n) % 500 for n in steps] for prompt in prompts]
