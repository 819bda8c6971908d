"""Sweeps of the toy engine through the real Snakemake, with a record of what each run did."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from sweeps import Project

REPORTING = {"aggregate", "render_report", "summarize"}
SLOW_TO_MAKE = ("measure_bandwidth", "tokenizer", "encode_prompts")
_earlier_caches = []


def make_toy_variant(precision="a", **settings):
    return {"engine": "toy_engine.py:Toy", "precision": precision, "threads": 1, **settings}


def make_grid(*prompt_tokens, **settings):
    return {"grid": {"prompt_tokens": list(prompt_tokens), "new_tokens": 4, **settings}}


@dataclass
class Ran:
    """What one command did."""

    stderr: str
    jobs: set  # the stages of which Snakemake started a job
    built: set  # cache entries that are new or were rewritten
    events: list  # the toy engine's

    @property
    def stages(self):
        return {entry.partition("/")[0] for entry in self.built}

    def filter_events(self, step):
        return [event for event in self.events if event["at"] == step]

    @property
    def exported(self):
        return sorted(event["precision"] for event in self.filter_events("export"))

    @property
    def timed(self):
        """Precision and prompt length of each cell. An export tries a prompt of 3 tokens."""
        return {
            (e["precision"], e["prompt"])
            for e in self.filter_events("generate")
            if e["prompt"] != 3
        }


class ToyProject(Project):
    """A working directory with a model and the toy engine in it."""

    def __init__(self, directory, model, warm=True):
        Path(directory).mkdir(parents=True, exist_ok=True)
        super().__init__(directory)
        shutil.copytree(model, self.directory / "model")
        shutil.copy(Path(__file__).with_name("toy_engine.py"), self.directory)
        self.environment["TOY"] = str(self.directory)
        self.journal = self.directory / "journal"
        self.journal.touch()
        self.set_faults()
        for cache in _earlier_caches:
            for stage in SLOW_TO_MAKE if warm else SLOW_TO_MAKE[:1]:
                for entry in (cache / stage).glob("*/"):
                    if not (self.cache / stage / entry.name).exists():
                        shutil.copytree(entry, self.cache / stage / entry.name)
        _earlier_caches.append(self.cache)

    def write(self, name_of_file="sweep", **config):
        defaults = {
            "models": {"m": "model"},
            "variants": {"v": make_toy_variant()},
            "workloads": make_grid(8),
        }
        super().write(name_of_file, **{**defaults, **config})

    def set_faults(self, *rules):
        (self.directory / "faults.json").write_text(json.dumps(rules))

    def read_events(self):
        return [json.loads(line) for line in self.journal.read_text().splitlines()]

    def list_entries(self):
        """Each cache entry, with when it was written."""
        files = [*self.cache.glob("*/*/entry.json"), *self.cache.glob("*/*/**/[0-9]*/entry.json")]
        return {str(f.parent.relative_to(self.cache)): f.stat().st_mtime_ns for f in files}

    def read_logs(self):
        files = self.directory.glob("results/.jobs/*/logs/*/*.log")
        return {(file, file.stat().st_mtime_ns) for file in files}

    def run(self, *options, name="sweep", status=0):
        entries, logs, events = (
            self.list_entries().items(),
            self.read_logs(),
            len(self.read_events()),
        )
        stderr = super().run(*options, name=name, status=status).stderr
        jobs = {file.parent.name for file, _ in self.read_logs() - logs}
        built = {entry for entry, _ in self.list_entries().items() - entries}
        return Ran(stderr, jobs, built, self.read_events()[events:])

    def start(self, name="sweep", *arguments, **options):
        """A run in the background, in a process group of its own as in a terminal."""
        with (self.directory / f"{name}.out").open("w") as output:
            return subprocess.Popen(
                [sys.executable, "-m", "gensweep", "run", f"{name}.yaml", *arguments],
                cwd=self.directory,
                env=self.environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
                **options,
            )

    def read_statuses(self, name="sweep"):
        """Each cell's status, by precision and prompt length."""
        return {
            (detail["point"]["precision"], int(detail["point"]["prompt_tokens"])): cell
            for cell, detail in zip(
                *map(self.read_document(name).get, ("cells", "details")), strict=True
            )
        }

    def read_outputs(self, name="sweep"):
        return {d["cell_id"]: d.get("outputs") for d in self.read_document(name)["details"]}

    def report(self, name="sweep"):
        return (self.directory / "results" / name / "report.html").read_text()


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
