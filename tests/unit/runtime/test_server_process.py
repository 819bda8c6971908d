"""Starting and ending launched servers."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from gensweep.core.errors import EngineFailure
from server_fixtures import STUB, build_stub_command, create_server, make_requests

pytestmark = pytest.mark.slow

# Leaves a daemon in a session of its own, holding 100 MB, and then becomes the stub.
WITH_DAEMON = """
import os, sys, time
ready, notify = os.pipe()
if not os.fork():
    os.setsid()
    ballast = b"x" * 100_000_000
    os.write(notify, b".")
    time.sleep(120)
    os._exit(0)
os.read(ready, 1)
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
DAEMON_COMMAND = shlex.join([sys.executable, "-c", WITH_DAEMON, str(STUB)]) + " --port {port}"
JOB = """
import sys
from pathlib import Path
from server_fixtures import create_server, make_requests
with create_server(sys.argv[1], Path(sys.argv[2])) as server:
    server.start()
    server.run_load(make_requests(1), 30)
    print(server._launcher.launch.directory, flush=True)
    server.run_load(make_requests(1), 120)
"""


def list_survivors(processes):
    """Those of `processes` that still run after at most 20 seconds."""
    deadline = time.monotonic() + 20

    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    while (survivors := list(filter(is_running, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return survivors


def test_a_command_is_split_before_its_fields_are_filled_in(tmp_path):
    directory = tmp_path / "a model; $HOME"
    directory.mkdir()
    with create_server(build_stub_command("--startup-s 0.3 --model {model}"), directory) as server:
        server.start()
        assert server.command[-1] == server.settings["served_model"] == str(directory)
        assert server.load_s > 0.3
        assert server.run_load(make_requests(1), 30).replies[0].error is None


def test_the_tree_is_measured_holds_the_lock_and_ends_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    with (
        (tmp_path / "lock").open("w") as lock,
        create_server(DAEMON_COMMAND, tmp_path, lock=lock.fileno()) as first,
        create_server(build_stub_command(), tmp_path, lock=lock.fileno()) as second,
    ):
        for server in (first, second):
            server.start()
            server.reset_peak()
        assert 90 < first.read_peak_mb() - second.read_peak_mb() < 120
        assert lock.name in [file.path for file in first.process.open_files()]
        variables = first.process.environ()
        assert variables["HF_HUB_OFFLINE"] == "1" and "HF_TOKEN" not in variables
        processes = [first.process, *first.process.children()]
        first.close()
        assert [process.is_running() for process in processes] == [False, False]
        assert second.run_load(make_requests(1), 30).replies[0].error is None


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_every_process_ends_with_the_job(tmp_path, number):
    command = [
        sys.executable,
        "-c",
        JOB,
        f"{DAEMON_COMMAND} --fault hang --fault-after 1",
        tmp_path,
    ]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        command,
        env=variables,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        directory = Path(job.stdout.readline().strip())
        processes = psutil.Process(job.pid).children(recursive=True)
        job.send_signal(number)
    assert len(processes) == 4  # the supervisor, the server, its daemon and the load client
    assert list_survivors(processes) == []
    assert not directory.exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("no-such-server {port}", "could not start: cannot run no-such-server: No such file"),
        (build_stub_command("--unknown"), "exited with status 2: .*unrecognized arguments"),
        ("sh -c 'kill -SEGV $$'", r"crashed \(SIGSEGV\)"),
        ("sleep 120", "no progress for 0.5 s"),
    ],
    ids=["absent", "exits", "crashes", "hangs"],
)
def test_a_failed_start_names_its_cause(tmp_path, command, cause):
    children = psutil.Process().children()
    server = create_server(command, tmp_path, call_timeout_s=0.5 if "sleep" in command else 60)
    with pytest.raises(EngineFailure, match=f"{cause}.*See .*job.log"):
        server.start()
    assert psutil.Process().children() == children


def test_a_server_that_dies_under_load_fails_at_once(tmp_path):
    with create_server(build_stub_command("--fault die"), tmp_path) as server:
        server.start()
        for _ in range(2):
            with pytest.raises(EngineFailure, match="exited with status 3: error: the stub died"):
                server.run_load(make_requests(2), 30, due_times_s=[0, 3600])


def test_a_server_that_other_machines_could_reach_is_ended(tmp_path, monkeypatch):
    list_connections = psutil.net_connections
    monkeypatch.setattr(
        psutil,
        "net_connections",
        lambda kind: [
            one._replace(laddr=("0.0.0.0", one.laddr[1])) for one in list_connections(kind)
        ],
    )
    server = create_server(build_stub_command(), tmp_path)
    with pytest.raises(EngineFailure, match=r"listens on 0\.0\.0\.0"):
        server.start()
    assert not server.process.is_running()
