"""Planning what a `tuned` export is calibrated on, and the quality at which it aims."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from gensweep.config.sweep import Quality
from gensweep.plan.graph import PlannedJob
from gensweep.specs.inputs import PromptSet
from gensweep.specs.targets import CalibrationSpec
from gensweep.store.cache import compute_digest

# Two for the gate's interval to clear its limit, and three for the sampling error of the gate and
# of the calibration.
MARGIN_STANDARD_ERRORS = 5
KL_SHARE = 0.8  # of `max_kl`


@dataclass(frozen=True)
class PlannedCalibration:
    """A calibration, with what an export's key and inputs need of it."""

    spec: CalibrationSpec
    key: str
    jobs: list[PlannedJob]  # that write the samples


def plan_calibration(
    sets: Iterable[PromptSet] = (), jobs: Iterable[PlannedJob] = (), gate: Quality | None = None
) -> PlannedCalibration:
    """For a model with these prompt sets. With no dataset, it uses built-in prompts alone."""
    distinct = {}  # sets that differ only in their purpose or a grid's size calibrate alike
    for one in sets:
        plain = replace(one, entry=Path(), prompt_tokens=None, rows=1, for_quality=False)
        if one.sample or not one.prompt_tokens:
            sample_name = Path(one.sample.name) if one.sample else None
            distinct[compute_digest(replace(plain, sample=sample_name))] = plain
    keys, gate = sorted(distinct), gate or Quality()
    standard_error = math.sqrt(gate.min_top1 * (1 - gate.min_top1) / gate.max_positions)
    margin = min(MARGIN_STANDARD_ERRORS * standard_error, (1 - gate.min_top1) / 2)
    spec = CalibrationSpec(
        [distinct[key] for key in keys] or [PromptSet(Path(), None)],
        min_top1=gate.min_top1 + margin,
        max_kl=gate.max_kl and gate.max_kl * KL_SHARE,
    )
    return PlannedCalibration(spec, compute_digest(keys, spec.min_top1, spec.max_kl), list(jobs))
