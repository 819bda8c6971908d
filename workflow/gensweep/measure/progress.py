"""Progress lines with the time left in the whole sweep. Jobs share their work through a file."""

import json
from pathlib import Path
from statistics import fmean, median

from gensweep.measure.work import Work
from gensweep.specs.job import Job

FILE = "progress.jsonl"


def format_duration(seconds: float) -> str:
    """A rough duration for people."""
    if seconds < 150:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def start_progress(directory: Path, planned: Work) -> None:
    """Begin a run."""
    (directory / FILE).write_text(json.dumps([planned, None]) + "\n")


def report_progress(
    job: Job, done: Work, message: str, costs: dict[str, float] | None = None, own_s: float = 0
) -> None:
    """Count `done`, and show `message` with the time left.

    `costs` are one timed cell's. `own_s` is what the job still needs for work in `done`.
    """
    file = job.directory / FILE
    with file.open("a") as lines:
        print(json.dumps([done, costs]), file=lines)
    (planned, _), *steps = map(json.loads, file.read_bytes().splitlines())
    total_done, all_costs = Work(), [one for _, one in steps if one]
    for work, _ in steps:
        total_done.update(work)
    # Little of the later stages' work is a slow variant's, so its costs must not weigh on them.
    left_s = own_s + sum(
        count * (fmean if unit == "timing" else median)([one[unit] for one in all_costs] or [0])
        for unit, count in (Work(planned) - total_done).items()
    )
    position = f"[{total_done['timing']}/{Work(planned)['timing']}] " if done["timing"] else ""
    remaining = f" (about {format_duration(left_s)} left)" if left_s >= 1 else ""
    job.print_status(f"{position}{message}{remaining}")
