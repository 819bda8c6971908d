"""`gensweep compare`, through its arguments."""

import argparse
import json
import math
import random
import re
import shlex
import subprocess
import sys

import pytest
from scipy import stats

import synthetic_results as synthetic
from gensweep.analysis.compare.noise import (
    BORROWED,
    OWN,
    SURVEY,
    estimate_cell_noise,
    estimate_ratio_interval,
)
from gensweep.cli import compare as command
from gensweep.core.errors import UserError
from locations import ROOT

PASS, REGRESSION, INCONCLUSIVE, BROKEN = 0, 3, 4, 5
GATE = "--fail-below 0.95 --fail-ttft-above 1.1 --fail-memory-above 1.1 --fail-quality-drop 0.01"
CONFIRMED, UNCONFIRMED = 2, 1  # places in `cells`


def parse(arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(arguments)


@pytest.fixture
def old():
    return synthetic.build(seed=1)


@pytest.fixture
def new():
    return synthetic.build(seed=2)


@pytest.fixture
def compare(old, new, tmp_path, capsys):
    """Returns the exit status, the JSON and the Markdown."""

    def run(options=GATE):
        synthetic.write(new, tmp_path / "new" / "results.json")
        paths = [str(synthetic.write(old, tmp_path / "old.json")), str(tmp_path / "new")]
        status = command.run_command(parse([*paths, *options.split(), "--format", "json"]))
        result = json.loads(capsys.readouterr().out)
        assert (
            command.run_command(parse([*paths, *options.split()]))
            == status
            == result["exit_status"]
        )
        return status, result, capsys.readouterr().out

    return run


def scale_column(cell, column, factor):
    for name in (column, f"{column}_low", f"{column}_high"):
        if name in cell:
            cell[name] *= factor


def get_speed_change(result, cell):
    found = next(c for c in result["cells"] if c["cell_id"] == cell["cell_id"])
    return found["changes"]["tokens_per_s"]


def test_a_second_timing_passes_whatever_the_names_and_order(new, compare):
    for cell in new["cells"]:
        cell.update(model="renamed", variant="other", variant_label="a|b <i>")
    new["cells"].reverse(), new["details"].reverse()
    new["models"] = {"renamed": {"source": "example/smol", "revision": "def"}}
    new["versions"]["torch"] = "2.14.0"
    new["machines"][0]["memory_mb"] = 32000
    status, result, markdown = compare()
    assert status == PASS
    assert [cell["outcome"] for cell in result["cells"]] == ["pass"] * 5
    assert [tuple(difference.values()) for difference in result["differences"]] == [
        ("machine memory_mb", 16000, 32000),
        ("torch", "2.13.0", "2.14.0"),
        ("revision of example/smol", "abc", "def"),
    ]
    assert r"a\|b \<i\>" in markdown and "2.14.0" in markdown


@pytest.mark.parametrize(
    ("column", "factor", "option"),
    [
        ("tokens_per_s", 0.85, "--fail-below 0.95"),
        ("ttft_ms", 1.3, "--fail-ttft-above 1.1"),
        ("peak_rss_mb", 1.11, "--fail-memory-above 1.1"),
        ("top1_agreement", 0.98, "--fail-quality-drop 0.01"),
    ],
)
def test_each_limit_catches_its_own_regression(new, compare, column, factor, option):
    scale_column(new["cells"][CONFIRMED], column, factor)
    status, result, markdown = compare(option)
    assert status == REGRESSION
    assert result["cells"][0]["variant"] == "onnx int8"
    assert re.search(rf"\| regression .*onnx int8.*{column}", markdown)
    assert compare(GATE.replace(option, ""))[0] == PASS


def test_gains_and_changes_at_the_limit_pass(old, new, compare):
    scale_column(new["cells"][0], "tokens_per_s", 2)
    scale_column(new["cells"][0], "ttft_ms", 0.5)
    old["cells"][0]["top1_agreement"], new["cells"][0]["top1_agreement"] = 0.97, 0.96
    assert compare()[0] == PASS


def test_a_loss_within_the_spread_between_processes_is_inconclusive(new, compare):
    scale_column(new["cells"][CONFIRMED], "tokens_per_s", 0.88)
    new["details"][CONFIRMED]["confirm_tokens_per_s"] = [60, 75, 66, 80, 70]
    assert compare("--fail-below 0.95")[0] == INCONCLUSIVE


def test_first_token_noise_comes_from_the_confirm_calls(new, compare):
    cell = new["cells"][CONFIRMED]
    scale_column(cell, "ttft_ms", 1.3)
    for round_number, ttft_ms in enumerate([30, 45, 36, 55, 28]):
        call = {"cell_id": cell["cell_id"], "phase": "confirm", "round": round_number}
        for column, values in new["samples"].items():
            values.append((call | {"ttft_ms": ttft_ms}).get(column))
    assert compare()[0] == INCONCLUSIVE


def test_noise_is_borrowed_and_then_taken_from_the_survey(new, compare):
    _, result, _ = compare()
    assert get_speed_change(result, new["cells"][CONFIRMED])["noise"] == OWN
    assert get_speed_change(result, new["cells"][UNCONFIRMED])["noise"] == BORROWED
    for detail in new["details"]:
        detail.pop("confirm_tokens_per_s", None)
    _, result, markdown = compare()
    assert get_speed_change(result, new["cells"][CONFIRMED])["noise"] == SURVEY
    assert "misses the spread between processes" in markdown


@pytest.mark.parametrize("factor", [0.5, 1])
@pytest.mark.parametrize("override", [{"disturbed": True}, {"hardware": "Another CPU"}])
def test_incomparable_timings_neither_pass_nor_regress(new, compare, override, factor):
    scale_column(new["cells"][0], "tokens_per_s", factor)
    new["cells"][0].update(override)
    status, result, _ = compare()
    assert status == INCONCLUSIVE
    assert (get_speed_change(result, new["cells"][0])["ratio"] is None) == ("hardware" in override)


def test_quality_is_judged_on_any_hardware(new, compare):
    new["cells"][CONFIRMED].update(hardware="Another CPU", quality_gate="fail")
    assert compare()[0] == REGRESSION


@pytest.mark.parametrize(
    ("part", "change"), [("cells", {"quality_positions": 512}), ("details", {"scored_tokens": "x"})]
)
def test_quality_on_other_positions_must_leave_the_intervals(new, compare, part, change):
    new["cells"][3].update(top1_agreement=0.76)
    assert compare()[0] == REGRESSION
    new[part][3].update(change)
    assert compare()[0] == INCONCLUSIVE
    new["cells"][3].update(top1_agreement=0.6, top1_high=0.65)
    assert compare()[0] == REGRESSION


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda d: (d["cells"].pop(), d["details"].pop()), "missing from NEW"),
        (lambda d: synthetic.break_cell(d, 4), "failed in NEW: The engine crashed."),
        (lambda d: synthetic.break_cell(d, 4, "unsupported"), "unsupported in NEW"),
        (lambda d: d["cells"][4].update(top1_agreement=None), "is no longer measured"),
        (lambda d: d["details"][4].update(measurement="1:" + d["cells"][4]["cell_id"]), "--fresh"),
    ],
)
def test_broken_cells_outrank_regressions(new, compare, damage, reason):
    scale_column(new["cells"][0], "tokens_per_s", 0.5)
    damage(new)
    status, result, markdown = compare()
    assert status == BROKEN and reason in markdown
    assert [cell["outcome"] for cell in result["cells"]][:3] == ["broken", "regression", "pass"]
    assert compare("")[0] == (BROKEN if " in NEW" in reason else PASS)


def test_a_failure_stays_broken_but_unsupported_and_new_cells_pass(old, new, compare):
    synthetic.break_cell(old, 3)
    for document in (old, new):
        synthetic.break_cell(document, 4, "unsupported")
    assert compare()[0] == PASS
    synthetic.break_cell(new, 3)
    assert compare()[0] == BROKEN


def test_a_limit_that_meets_no_figure_does_not_pass(old, new, compare):
    for cell in old["cells"] + new["cells"]:
        cell["ttft_ms"] = None
    assert compare()[0] == INCONCLUSIVE
    old.update(cells=[], details=[])
    assert compare()[0] == BROKEN


def test_the_interval_covers_the_true_ratio_95_times_in_100():
    rng = random.Random(0)

    def make_timing(rate, spread):
        survey, *rounds = (rate * math.exp(rng.gauss(0, spread)) for _ in range(6))
        details = [{"cell_id": "a", "confirm_tokens_per_s": rounds}]
        document = {"cells": [{"cell_id": "a"}], "details": details}
        return survey, estimate_cell_noise(document, "tokens_per_s")["a"]

    covered = 0
    for _ in range(2000):
        (before, old_noise), (after, new_noise) = make_timing(100, 0.02), make_timing(90, 0.04)
        low, high = estimate_ratio_interval(after / before, old_noise, new_noise)
        covered += low <= 0.9 <= high
    assert stats.binomtest(covered, 2000, 0.95).pvalue > 0.001


@pytest.mark.parametrize(
    "option",
    ["--fail-below 95", "--fail-below 5%", "--fail-below nan", "--fail-memory-above 0.1"],
)
def test_a_mistaken_limit_gets_an_example(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["a", "b", *option.split()])
    assert "such as" in capsys.readouterr().err


def test_a_missing_sweep_is_named(tmp_path):
    with pytest.raises(UserError, match="absent"):
        command.run_command(parse([str(tmp_path / "absent"), str(tmp_path)]))


def test_the_command_imports_no_heavy_library():
    code = "import sys, gensweep.cli.compare; print({'scipy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_manual_uses_real_options():
    manual = (ROOT / "docs" / "compare.md").read_text().replace("\\\n", "")
    commands = re.findall(r"^ *gensweep compare ([^|>\n]*)", manual, re.MULTILINE)
    assert {parse(shlex.split(line)).min_speed_ratio for line in commands} == {None, 0.95}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"quality_gate": "fail"}, REGRESSION),
        ({"quality_gate": "unclear"}, INCONCLUSIVE),
        ({}, PASS),
    ],
)
def test_a_lost_pass_or_a_new_failure_needs_no_limit(new, compare, change, expected):
    new["cells"][CONFIRMED].update(change)
    assert compare("")[0] == expected
    synthetic.break_cell(new, UNCONFIRMED)
    assert compare("")[0] == BROKEN


@pytest.mark.parametrize(("adapter", "expected"), [("a", INCONCLUSIVE), ("broken", REGRESSION)])
def test_changed_outputs_count_when_the_reference_moved_with_them(
    old, new, compare, adapter, expected
):
    for document, adapter_digest, tokenizers in ((old, "a", "0.22"), (new, adapter, "0.23")):
        document["models"]["smol"].update(weights_digest="w", adapter_digest=adapter_digest)
        document["packages"] = {"tokenizers": tokenizers}
    for output in new["details"][CONFIRMED]["outputs"]:
        output["text"] = "!!!!"
    status, result, _ = compare("--fail-quality-drop 0")
    assert status == expected
    assert "4 of 4 outputs changed" in result["cells"][0]["findings"][0]["reason"]
    subjects = [difference["subject"] for difference in result["differences"]]
    assert subjects == ["tokenizers", *["adapter of example/smol"] * (adapter == "broken")]


def test_cells_can_be_selected_and_latency_limited(new, compare):
    cell = new["cells"][CONFIRMED]
    cell["latency_ms"] *= 2
    assert compare("--fail-latency-above 1.2")[0] == REGRESSION
    status, result, _ = compare("--fail-latency-above 1.2 --cells baseline=true")
    assert (status, len(result["cells"])) == (PASS, 1)
    with pytest.raises(UserError, match="Did you mean 'engine'"):
        compare("--cells engin=torch")
    with pytest.raises(UserError, match="no cell has engine=absent"):
        compare("--cells engine=absent")


@pytest.mark.parametrize(
    ("verdict", "expected"), [("same", PASS), ("slower", REGRESSION), (None, INCONCLUSIVE)]
)
def test_one_sweep_fails_if_a_variant_is_confirmed_slower(new, tmp_path, capsys, verdict, expected):
    new["cells"][CONFIRMED].update(speedup=0.98, verdict=verdict)
    path = str(synthetic.write(new, tmp_path / "new.json"))
    assert command.run_command(parse([path, "--fail-slower"])) == expected
    assert ("confirmed slower" in capsys.readouterr().out) == (verdict == "slower")
    with pytest.raises(UserError, match="name two sweeps"):
        command.run_command(parse([path]))


@pytest.mark.parametrize(
    ("change", "expected"),
    [({}, PASS), ({"concurrency": 4}, REGRESSION), ({"meets_limits": False}, REGRESSION)],
)
def test_a_lost_capacity_is_a_regression_at_the_same_speed(old, new, compare, change, expected):
    for document in (old, new):
        document["cells"][0].update(concurrency=32, meets_limits=True)
    new["cells"][0].update(change)
    assert compare()[0] == expected


def test_rounds_on_different_batches_are_not_taken_for_noise():
    rows = [("timed", 0, batch, 100 * (1 + batch)) for batch in range(4)]
    rows += [("confirm", n, n, 100 * (1 + n) * (1 + 0.01 * (n % 2))) for n in range(4)]
    samples = dict(
        zip(("phase", "round", "batch", "latency_ms"), zip(*rows, strict=True), strict=True)
    )
    document = {"cells": [{"cell_id": "a"}], "samples": samples | {"cell_id": ["a"] * len(rows)}}
    assert estimate_cell_noise(document, "latency_ms")["a"].variance < 0.01**2
