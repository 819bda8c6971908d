"""The rates that a sweep's cells have reached, so that one far behind can stop sampling early.

Timed jobs share them through two files in the sweep's job directory.
"""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from gensweep.specs.cells import Cell, Trial
from gensweep.store.cache import write_atomically

GROUPS_FILE, RATES_FILE = "rivals.json", "rates.jsonl"
LEADER_COUNT = 2  # since the fastest may yet fail the gate
FAR_BEHIND = 1.25


def write_groups(directory: Path, cells: list[Cell]) -> None:
    """List the timings that compete on speed alone, and drop the rates of all others."""
    groups: dict[str, list[str]] = defaultdict(list)
    standalone = set()
    for cell in cells:
        if trial := cell.trial:
            groups[trial.measurement].append(cell.group)
            has_limits = cell.constraints or cell.min_task_score
            if has_limits or trial.load or cell.objective != "tokens_per_s":
                standalone.add(trial.measurement)
    groups = {key: names for key, names in groups.items() if key not in standalone}
    rates = [item for item in _read_rates(directory).items() if item[0] in groups]
    write_atomically(directory / GROUPS_FILE, json.dumps(groups).encode())
    write_atomically(directory / RATES_FILE, "".join(f"{json.dumps(r)}\n" for r in rates).encode())


def _read_rates(directory: Path) -> dict[str, float]:
    with suppress(OSError, ValueError):
        return dict(map(json.loads, (directory / RATES_FILE).read_bytes().splitlines()))
    return {}


class Rivals:
    """What one timed job knows of the other runners."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.groups: dict[str, list[str]] = {}
        with suppress(OSError):
            self.groups = json.loads((directory / GROUPS_FILE).read_bytes())
        self.rates: dict[str, list[float]] = defaultdict(list)
        for measurement, rate in _read_rates(directory).items():
            for group in set(self.groups.get(measurement, ())):
                self.rates[group].append(rate)

    def get_losing_rate(self, trial: Trial) -> float | None:
        """The tokens/s below which `trial` is far behind the leaders of each of its groups.

        None if its survey must stand alone.
        """
        if trial.measurement not in self.groups:
            return None
        ranked = (sorted(self.rates[g])[::-1] for g in self.groups[trial.measurement])
        last_leaders = [(rates[LEADER_COUNT - 1 :] or [0])[0] for rates in ranked]
        return min(last_leaders) / FAR_BEHIND

    def add_rate(self, trial: Trial, tokens_per_s: float) -> None:
        """Tell later jobs a cell's rate."""
        with (self.directory / RATES_FILE).open("a") as file:
            print(json.dumps([trial.measurement, tokens_per_s]), file=file)
