"""Running a sweep from Python."""

import json
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import psutil

from gensweep.analysis.frames import Results, load_results
from gensweep.config.load import load_config
from gensweep.core.errors import UserError
from gensweep.launch.command import build_snakemake_command

STOP_GRACE_S = 2


def run_sweep(
    config: str | Path | Mapping[str, Any],
    workspace: str | Path = ".",
    *,
    fresh: bool = False,
    refresh: bool = False,
    options: Sequence[str] = (),
    timeout_s: float | None = None,
    log_file: str | Path | None = None,
) -> Results:
    """Run a sweep as `gensweep run` does in `workspace`, and return what `load_results` would.

    `config` is a YAML file, or its content as a mapping whose paths start at `workspace`.
    `options` go to Snakemake. Failed cells are rows of the results. A bad config, or a run that
    wrote no results, raises `UserError`. After `timeout_s` the sweep is stopped, with its finished
    work cached, and `TimeoutError` is raised. `log_file` gets what the sweep would print.
    """
    workspace = Path(workspace).resolve()
    workspace.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if isinstance(config, Mapping):
            file = stack.enter_context(
                tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix=".config-", dir=workspace)
            )
            json.dump({"name": "sweep", **config}, file, default=str, ensure_ascii=False)
            file.flush()
            config = file.name
        config_file = Path(config).resolve()
        results_file = workspace / "results" / load_config(config_file).name / "results.json"
        earlier_ns = _get_mtime_ns(results_file)
        command, variables = build_snakemake_command(config_file, list(options), fresh, refresh)
        log = stack.enter_context(Path(log_file).open("wb")) if log_file else None
        status = _run_process(command, workspace, variables, timeout_s, log)
    if status and _get_mtime_ns(results_file) == earlier_ns:
        summary = (
            f"the sweep exited with {status}, and wrote no results. See {log_file or 'stderr'}."
        )
        lines = Path(log_file).read_text(errors="replace").splitlines() if log_file else []
        causes = (line.removeprefix("error: ") for line in lines if line.startswith("error: "))
        raise UserError(next(causes, summary))
    return load_results(results_file)


def _run_process(
    command: list[str],
    workspace: Path,
    variables: dict[str, str],
    timeout_s: float | None,
    log: IO[bytes] | None,
) -> int:
    with subprocess.Popen(command, cwd=workspace, env=variables, stdout=log, stderr=log) as process:
        try:
            return process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the sweep was stopped after timeout_s={timeout_s:g}") from None
        finally:
            if process.poll() is None:
                _stop_process_tree(process)


def _stop_process_tree(process: subprocess.Popen[bytes]) -> None:
    """Snakemake is killed first, since on a signal it would wait for its running jobs."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:  # parents first, so that no job stores a stop as a crash
        with suppress(psutil.Error):
            descendant.terminate()
    for survivor in psutil.wait_procs(descendants, STOP_GRACE_S)[1]:
        with suppress(psutil.Error):
            survivor.kill()


def _get_mtime_ns(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None
