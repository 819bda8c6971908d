"""How the user asked for a sweep, beyond its config."""

from dataclasses import dataclass

EVERY_RULE = "*"


@dataclass(frozen=True)
class RunOptions:
    """Command-line choices that change the plan."""

    forced: frozenset[str] = frozenset()  # the rules and files of --forcerun
    # Timings downstream of these count only if they were made after `forced_since_ns`. They are
    # `forced`, and those of an earlier run that was interrupted.
    outdated: frozenset[str] = frozenset()
    forced_since_ns: int = 0
    refresh: bool = False  # ask the Hub again for each model's commit
    # What the profile asks of a cluster, for jobs without and with a GPU. The submit host is not
    # the measured machine, so this keys the timings there.
    cluster: dict[str, dict[str, str]] | None = None
