"""`run_sweep`'s timeout and log, with a shell script in place of Snakemake."""

import os

import pytest

from gensweep.core.errors import UserError
from gensweep.launch import api
from toy_sweeps import is_running, wait_for

CONFIG = {
    "models": {"m": "org/model"},
    "variants": {"v": {"engine": "torch"}},
    "workloads": {"w": {"prompt_tokens": 4, "new_tokens": 4}},
}


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    def run_script(script, **options):
        command = ["sh", "-c", script], dict(os.environ)
        monkeypatch.setattr(api, "build_snakemake_command", lambda *_: command)
        monkeypatch.setattr(api, "STOP_GRACE_S", 0.1)
        return api.run_sweep(CONFIG, tmp_path, **options)

    return run_script


def test_a_timeout_ends_descendants_that_ignore_sigterm(run_script, tmp_path):
    with pytest.raises(TimeoutError, match="timeout_s=1"):
        run_script("trap '' TERM; (sleep 600 & echo $! > pid; wait) & wait", timeout_s=1)
    wait_for(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_log_takes_the_output_and_gives_the_error_its_cause(run_script, tmp_path, capfd):
    log_file = tmp_path / "sweep.log"
    with pytest.raises(UserError, match=r"^no such model\.$"):
        run_script("echo planning; echo 'error: no such model.' >&2; exit 2", log_file=log_file)
    assert log_file.read_text() == "planning\nerror: no such model.\n"
    assert capfd.readouterr() == ("", "")
    with pytest.raises(UserError, match=r"exited with 9, .* See .*sweep\.log"):
        run_script("exit 9", log_file=log_file)
