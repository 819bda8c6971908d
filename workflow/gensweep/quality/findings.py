"""The three outcomes of a quality check."""

from collections.abc import Iterable

from gensweep.core.statistics import Interval

Finding = tuple[str, str]  # pass, fail or unclear; and why, unless it passed
PASS: Finding = ("pass", "")


def check_at_most(name: str, interval: Interval | None, limit: float) -> Finding:
    """Passes only if the whole interval is within `limit`."""
    if interval is None:
        return "unclear", f"{name} could not be measured"
    if interval.high <= limit:
        return PASS
    if interval.low > limit:
        return "fail", f"{name} {interval.value:.3g} is above {limit:g}"
    return "unclear", f"{name} ({interval.low:.3g} to {interval.high:.3g}) may be above {limit:g}"


def select_worst(findings: Iterable[Finding]) -> Finding:
    """The finding that decides; of equal ones, the first."""
    return max(findings, key=lambda finding: ("pass", "unclear", "fail").index(finding[0]))
