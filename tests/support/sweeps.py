"""Running the real pipeline in a scratch directory, and seeing what it built."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import yaml

# Tests share the machine, so load must not count as a disturbance.
FAST = {"warmup": 1, "repeats": 2, "max_other_load": 1000}


class Project:
    """A user's working directory."""

    def __init__(self, directory):
        self.directory = Path(directory)
        self.cache = self.directory / "results" / "cache"
        self.environment = {**os.environ, "GENSWEEP_LOCK": str(self.directory / "machine.lock")}

    def write(self, name="sweep", **config):
        """Write a config; timing is brief, and quality and confirm are off unless given."""
        config = {"measure": FAST, "quality": False, "confirm": False, **config}
        text = yaml.safe_dump(json.loads(json.dumps(config, default=str)), sort_keys=False)
        (self.directory / f"{name}.yaml").write_text(text)

    def run_command(self, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, "-m", "gensweep", *map(str, arguments)],
            cwd=self.directory,
            env=self.environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def run(self, *options, name="sweep", status=0):
        return self.run_command("run", f"{name}.yaml", *options, status=status)

    def read_document(self, name="sweep"):
        return json.loads((self.directory / "results" / name / "results.json").read_bytes())

    def read_rows(self, name="sweep", file="results.csv"):
        with (self.directory / "results" / name / file).open(newline="", encoding="utf-8") as lines:
            return list(csv.DictReader(lines))
