"""Running one stage as a job: its spec, its log, the machine lock and its manifest."""

import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, get_type_hints

from pydantic_core import to_json

from gensweep.core.errors import EngineFailure, UserError
from gensweep.core.formatting import escape_controls
from gensweep.core.lifetime import adopt_orphans, set_parent_death_signal
from gensweep.core.machine import lock_machine
from gensweep.core.variables import PRIVACY_VARIABLES
from gensweep.specs.job import SETTINGS, Job, Manifest, read_wiring
from gensweep.store.cache import invalidate_entry, read_json, write_atomically
from gensweep.store.fingerprint import FileFingerprint, check_job_inputs, job_inputs

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _handle_stop_signal(*_: object) -> None:
    """Stop by an exception, so that the engine's own children are ended too.

    A dying parent signals once for each of its threads, and a repeat would cut that short.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def run_job(
    stage: Callable[[Any, Job], Manifest | None],
    machine: Literal["alone", "shared"] = "shared",
) -> None:
    """Run `stage` as `script MANIFEST LOG CPU_SHARE [RETRIES_LEFT]` asks."""
    manifest_file, log, cpu_share = Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3])
    retries_left = int(sys.argv[4]) if sys.argv[4:] else 0
    spec_file, directory = manifest_file.with_suffix(".spec"), manifest_file.parents[1]
    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _handle_stop_signal)
    set_parent_death_signal(signal.SIGTERM)
    adopt_orphans()
    os.environ.update(PRIVACY_VARIABLES)
    terminal = os.fdopen(os.dup(2), "w", errors="replace")
    with log.open("a") as file:  # libraries write to the descriptors themselves
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)

    def report_wait() -> None:
        print("Waiting for another gensweep job on this machine.", file=terminal, flush=True)

    try:
        with lock_machine(machine == "alone", report_wait) as lock:
            spec = read_json(spec_file, next(iter(get_type_hints(stage).values())))
            wiring = read_wiring(manifest_file)
            inputs = list(map(Path, wiring["inputs"]))
            settings = json.loads((directory / SETTINGS).read_bytes())
            job_inputs.extend(FileFingerprint(**file) for file in wiring["watched"])
            job = Job(
                log.resolve(),
                terminal,
                directory,
                inputs,
                cpu_share,
                lock,
                retries_left=retries_left,
                **settings,
            )
            check_job_inputs()
            for entry in wiring["invalidated"]:
                invalidate_entry(Path(entry))
            write_atomically(manifest_file, to_json(stage(spec, job) or Manifest()))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        expected = isinstance(error, UserError | EngineFailure)
        message = error if expected else f"{stage.__name__} failed: {error}. See {log}"
        print(escape_controls(f"error: {message}"), file=terminal, flush=True)
        with suppress(OSError):
            traceback.print_exc()
        sys.exit(1)
