"""What planning says of limits and prices, and which records `score_sample` draws."""

from dataclasses import replace
from pathlib import Path

import pytest

from fakes import RUNNER, make_trial
from gensweep.config.dataset import Dataset
from gensweep.config.sweep import Sweep
from gensweep.core.errors import UserError
from gensweep.data.sampling import sample_dataset
from gensweep.plan.goals import check_limits, check_prices
from gensweep.plan.prompts import PlannedSample
from gensweep.plan.scoring import ScoringPlanner
from gensweep.specs.cells import Load

ENDPOINT = {"engine": "server", "url": "http://localhost:8000/v1", "served_model": "m"}


@pytest.fixture
def tickets(tmp_path):
    file = tmp_path / "tickets.csv"
    file.write_text(
        "Prompt,Answer,My Note,My Note\n" + "".join(f"p{n},a,x,y\n" for n in range(100))
    )
    return file


def make_config(file, dataset=None, workload=None, **settings):
    defaults = {
        "models": {"m": "example/m"},
        "datasets": {"d": {"path": file, **(dataset or {})}},
        "variants": {"v": {"engine": "torch"}},
        "workloads": {"w": {"dataset": "d", **(workload or {})}},
    }
    return Sweep.model_validate(defaults | settings)


def list_warnings(file, *arguments, **settings):
    samples = {"d": PlannedSample(file.with_name("absent"), None, "")}
    return check_limits(make_config(file, *arguments, **settings), Path("my.yaml"), samples)


@pytest.mark.parametrize(
    ("dataset", "workload", "quality", "expected"),
    [
        (
            {"sample": 16},
            {"min_task_score": 0.8},
            {},
            "16 records; it takes 17 or more. Raise `score_s",
        ),
        ({"sample": 4, "score_sample": 17}, {"min_task_score": 0.8}, {}, None),
        (
            {"score_sample": 900},
            {"min_task_score": 0.99},
            {},
            "100 records; it takes 368 or more. Add",
        ),
        ({"sample": 20}, {}, {"max_task_drop": 0.05}, "20 records; it takes 72"),
        ({"sample": 58, "score_sample": 99}, {"constraints": {"ttft_p95_ms": 9}}, {}, "`sample`"),
        ({"sample": 59}, {"constraints": {"ttft_p95_ms": 9}}, {}, None),
        ({}, {"constraints": {"latency_p95_ms": 9}, "batch_size": 2}, {}, "it takes 117"),
    ],
)
def test_a_limit_that_so_few_records_cannot_meet_is_named(
    tickets, dataset, workload, quality, expected
):
    warnings = list_warnings(tickets, dataset, workload, quality=quality)
    assert [expected in warning for warning in warnings] == [True] * bool(expected)


def test_a_missing_metric_is_found_before_anything_runs(tickets):
    with pytest.raises(UserError, match=r"min_task_score needs scores: give datasets\.d"):
        list_warnings(tickets, {"reference": False}, {"min_task_score": 0.5})
    (warning,) = list_warnings(tickets, {"reference": False}, models={"a": "x/a", "b": "x/b"})
    assert "no answer across models" in warning


@pytest.mark.parametrize(
    ("other", "price", "is_refused"),
    [
        ({"engine": "onnxruntime"}, None, False),
        ({"engine": "onnxruntime", "price_per_hour": 2}, None, True),
        ({"engine": "onnxruntime", "price_per_hour": 2}, 1, False),
        (ENDPOINT, 1, True),
        (ENDPOINT, None, True),
    ],
)
def test_cost_needs_every_price_or_one_machine(tickets, other, price, is_refused):
    variants = {"v": {"engine": "torch"}, "other": other}
    config = make_config(
        tickets, {}, {"objective": "cost"}, variants=variants, price_per_hour=price
    )
    if is_refused:
        with pytest.raises(UserError, match="has no price"):
            check_prices(config, Path("my.yaml"))
    else:
        check_prices(config, Path("my.yaml"))


@pytest.mark.parametrize(
    ("sample", "score_sample", "counts"),
    [
        (8, 30, (8, 22)),
        (8, 500, (8, 92)),
        (None, 80, (64, 16)),
        (8, 8, (8, 0)),
        (200, 300, (100, 0)),
    ],
)
def test_score_sample_adds_records_and_keeps_the_timed_ones(tickets, sample, score_sample, counts):
    dataset = Dataset(path=tickets, sample=sample, score_sample=score_sample)
    timed, untimed = (sample_dataset(one).records for one in (dataset.select_timed(), dataset))
    assert (len(timed), len(untimed)) == counts
    assert len({record.id for record in timed + untimed}) == sum(counts)
    assert timed == sample_dataset(Dataset(path=tickets, sample=sample or 64)).records
    columns = {"Prompt": f"p{timed[0].id}", "Answer": "a", "My Note": "x", "My Note (4)": "y"}
    assert timed[0].columns == columns


def test_loads_share_their_untimed_outputs_but_batch_sizes_and_runners_do_not(tmp_path):
    planner, trial = ScoringPlanner(tmp_path), replace(make_trial(), sample=Path("sample"))

    def plan_entry(output_key="key", **changes):
        return planner.add_trial(RUNNER, output_key, replace(trial, **changes)).timing

    assert plan_entry() == plan_entry(timing=Path("other"), load=Load("concurrency", 8, {}))
    others = plan_entry(batch_size=2), plan_entry(stop=("x",)), plan_entry("another key")
    assert len({plan_entry(), *others}) == 4
    assert [len(spec.trials) for spec in planner.list_specs()] == [3, 1]
