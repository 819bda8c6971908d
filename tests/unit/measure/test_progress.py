"""What timed jobs tell each other: their rates, and the work that is left."""

import io
from dataclasses import replace

from fakes import RUNNER, make_trial
from gensweep.measure.progress import report_progress, start_progress
from gensweep.measure.rivals import Rivals, write_groups
from gensweep.measure.work import Work
from gensweep.specs.cells import Cell
from gensweep.specs.job import Job


def test_the_time_left_covers_every_stage(tmp_path):
    job = Job(tmp_path / "log", io.StringIO(), tmp_path, [])
    start_progress(tmp_path, Work(timing=2, evidence=2, round=10))
    report_progress(job, Work(timing=1), "a", {"timing": 8, "evidence": 3, "round": 2})
    report_progress(job, Work(timing=1), "b")
    report_progress(job, Work(evidence=2), "judged")
    report_progress(job, Work(round=10), "first round", own_s=12)
    report_progress(job, Work(), "last round")
    assert job.terminal.getvalue().splitlines() == [
        "[1/2] a (about 34 s left)",
        "[2/2] b (about 26 s left)",
        "judged (about 20 s left)",
        "first round (about 12 s left)",
        "last round",
    ]


def test_a_cell_loses_only_to_two_rivals_of_the_present_sweep(tmp_path):
    cells = [Cell(name, "group", "", RUNNER, 1, 1, {}, False, make_trial(name)) for name in "abc"]
    first, second, third = (cell.trial for cell in cells)
    write_groups(tmp_path, cells)
    Rivals(tmp_path).add_rate(first, 200)
    assert Rivals(tmp_path).get_losing_rate(third) == 0
    Rivals(tmp_path).add_rate(second, 100)
    write_groups(tmp_path, cells)
    assert Rivals(tmp_path).get_losing_rate(third) == 80
    write_groups(tmp_path, [*cells[:2], replace(cells[2], constraints={"ttft_ms": 1})])
    assert Rivals(tmp_path).get_losing_rate(third) is None
    write_groups(tmp_path, cells[1:])
    assert Rivals(tmp_path).get_losing_rate(third) == 0
