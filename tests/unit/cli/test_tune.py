"""The flags of `gensweep tune`."""

import signal
import sys
from pathlib import Path

import pytest

from gensweep.cli.main import main
from gensweep.cli.tune import parse_budget_s


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5H", 5400), ("2 min 5 sec", 125)],
)
def test_a_budget_is_a_duration(text, seconds):
    assert parse_budget_s(text) == seconds


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--budget=10", "--budget 10: give a number and its unit"),
        ("--budget=-5m", "--budget -5m: give a number"),
        ("--budget=10ms", "--budget 10ms: give a number"),
        ("--budget=999h", "--budget 999h: the limit is 168h"),
        ("--prompts=promts.csv", "Did you mean 'prompts.csv'?"),
        ("--model=./absent", "--model ./absent: "),
        ("--draft=./absent", "--draft ./absent: "),
        ("--quality=lax", "--quality lax: Valid choices: strict, balanced"),
        ("--max-new-tokens=0", "--max-new-tokens 0: should be greater"),
        ("--device=cuda:99", "--device cuda:99: "),
        ("--name=../up", "--name ../up: "),
        ("--budget=1m", "Choose one with --field"),
    ],
)
def test_a_bad_flag_is_named_and_nothing_is_written(flag, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    Path("prompts.csv").write_text("prompt,question\na,b\nc,d\n")
    arguments = ["gensweep", "tune", "--model=.", "--prompts=prompts.csv", flag]
    monkeypatch.setattr(sys, "argv", arguments)
    assert main() == 2
    assert message in capsys.readouterr().err
    assert not Path("results").exists()
