"""How soon the default sweep of release 0.1.0 ends, against that release; then after an edit."""

import csv
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.harness import ROOT, WORK, Skipped, install_environment, report

RELEASE_COMMIT = "bfa4e5c"
SECONDS_BY_UNIT = {"s": 1, "min": 60, "h": 3600}
EDITS = {
    "one more variant": ("[int8, int4]", "[int8, int4, fp32]"),
    "another prompt length": ("prompt_tokens: 128", "prompt_tokens: 96"),
}


def install_release() -> tuple[Path, Path]:
    """The release's source, and a Python with its locked libraries."""
    source = WORK / RELEASE_COMMIT
    if not source.exists():
        git = subprocess.run(
            ["git", "archive", RELEASE_COMMIT], cwd=ROOT, capture_output=True, check=False
        )
        if git.returncode:
            raise Skipped(f"this checkout's history lacks {RELEASE_COMMIT}")
        source.mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=git.stdout, cwd=source, check=True)
    lock = str(source / "envs" / "requirements.lock")
    return source, install_environment(
        "release", ["torch==2.13.0"], ["--no-deps", "-r", lock, "-e", str(source)]
    )


def _prepare_workspace(name: str, source: Path) -> Path:
    workspace = WORK / name
    shutil.rmtree(workspace, ignore_errors=True)
    workspace.mkdir()
    for file in ("config.yaml", "prompts.jsonl"):
        shutil.copy(source / file, workspace)
    return workspace


def _time_run(python: Path | str, workspace: Path) -> tuple[float, list[float]]:
    """The run's seconds, and each estimate of the time left ÷ the time that was left."""
    command = [python, "-m", "gensweep", "run", "config.yaml", "--cores", "4"]
    variables = {**os.environ, **({} if python == sys.executable else {"PYTHONPATH": ""})}
    estimates, start = [], time.perf_counter()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with (
        (WORK / "bench.log").open("a") as log,
        subprocess.Popen(command, cwd=workspace, env=variables, text=True, **pipes) as run,
    ):
        for line in run.stdout:
            now_s = time.perf_counter() - start
            print(f"{now_s:6.1f} {line}", end="", file=log, flush=True)
            if found := re.search(r"about ([\d.]+) (\w+) left", line):
                estimates.append((now_s, float(found[1]) * SECONDS_BY_UNIT[found[2]]))
    total_s = time.perf_counter() - start
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)
    return total_s, [left_s / (total_s - now_s) for now_s, left_s in estimates]


def _list_winners(workspace: Path) -> list[str]:
    with (workspace / "results" / "default" / "results.csv").open(encoding="utf-8-sig") as file:
        rows = csv.DictReader(file)
        return [row["variant_label"] for row in rows if row["recommended"].lower() == "true"]


def _describe_estimates(ratios: list[float]) -> str:
    close_count = sum(abs(ratio - 1) <= 1 / 3 for ratio in ratios)
    return f"{close_count} of {len(ratios)} estimates of the time left within a third"


def main(*parts: str) -> None:
    """`answer_time:new` leaves out the release and the edits."""
    source, release_python = install_release()
    workspace = _prepare_workspace("answer-new", source)
    new_s, ratios = _time_run(sys.executable, workspace)
    report(
        "default sweep", f"{new_s:.0f} s, {_list_winners(workspace)}, {_describe_estimates(ratios)}"
    )
    if parts:
        return
    release_workspace = _prepare_workspace("answer-release", source)
    release_s = _time_run(release_python, release_workspace)[0]
    report("release 0.1.0", f"{release_s:.0f} s, {_list_winners(release_workspace)}")
    report("default sweep, times sooner", f"{release_s / new_s:.2f}")
    for name, (old, new) in EDITS.items():
        (workspace / "config.yaml").write_text(
            (source / "config.yaml").read_text().replace(old, new)
        )
        seconds, ratios = _time_run(sys.executable, workspace)
        report(f"default sweep with {name}", f"{seconds:.0f} s, {_describe_estimates(ratios)}")
