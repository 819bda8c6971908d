"""A real one-node SLURM, on the loopback of its own network namespace.

Only SLURM's commands enter that namespace, so jobs cannot reach what the submit host reaches.
The daemons have a PID namespace too, which ends with the process that made it.
"""

import os
import shutil
import socket
import subprocess
import time

import pytest

from requirements import skip_outside_ci

PATH = f"{os.environ['PATH']}:/usr/sbin"
DAEMONS = ("munged", "slurmctld", "slurmd")
COMMANDS = ("sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")
CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={directory}/munge.sock
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
MinJobAge=3600
MpiDefault=none
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus} RealMemory=64000 Features=fast Gres=gpu:mock-80gb:1
PartitionName=main Nodes=ALL Default=YES MaxTime=30 State=UP
PartitionName=accelerated Nodes=ALL State=UP
"""
BOOT = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file=munge.key --socket="$PWD/munge.sock" --pid-file="$PWD/munge.pid" \
    --seed-file="$PWD/munge.seed" --log-file="$PWD/munge.log"
slurmctld -D &
slurmd -D &
read -r _
"""
# The jobstep plugin drops SLURM_CONF, so each command sets it again.
WRAPPER = """\
#!/bin/sh
export SLURM_CONF='{directory}/slurm.conf'
[ -n "$SLURMD_NODENAME" ] && exec {program} "$@"
exec nsenter --net=/proc/{pid}/ns/net {program} "$@"
"""


def require_slurm():
    missing = [name for name in (*DAEMONS, *COMMANDS, "ip") if not shutil.which(name, path=PATH)]
    if missing or os.geteuid() or subprocess.run(["unshare", "--net", "true"]).returncode:
        reason = f"needs root, namespaces and SLURM (missing programs: {missing})"
        skip_outside_ci(reason)


class SlurmNode:
    def __init__(self, directory):
        self.directory = directory
        self.path = f"{directory / 'bin'}:{os.environ['PATH']}"

    def __enter__(self):
        directory, host = self.directory, socket.gethostname().partition(".")[0]
        for name in ("bin", "state", "spool"):
            (directory / name).mkdir()
        (directory / "slurm.conf").write_text(
            CONFIG.format(directory=directory, host=host, cpus=CPUS)
        )
        (directory / "gres.conf").write_text("Name=gpu Type=mock-80gb File=/dev/null\n")
        (directory / "munge.key").write_bytes(os.urandom(128))
        (directory / "munge.key").chmod(0o600)
        with (directory / "daemons.log").open("w") as log:
            self.process = subprocess.Popen(
                ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "sh", "-c", BOOT],
                cwd=directory,
                env={"PATH": PATH, "SLURM_CONF": str(directory / "slurm.conf")},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        for name in COMMANDS:
            program = shutil.which(name, path=PATH)
            text = WRAPPER.format(directory=directory, program=program, pid=self.process.pid)
            (directory / "bin" / name).write_text(text)
            (directory / "bin" / name).chmod(0o755)
        self._wait_until_idle()
        return self

    def __exit__(self, *_):
        self.process.stdin.close()
        self.process.wait()

    def _wait_until_idle(self):
        deadline = time.monotonic() + 60
        # The socket shows that the namespace exists, so sinfo cannot ask the host's own SLURM.
        while (
            not (self.directory / "munge.sock").exists()
            or "idle" not in self.read_command("sinfo").split()
        ):
            if time.monotonic() > deadline or self.process.poll() is not None:
                self.__exit__()
                pytest.fail(f"SLURM did not start:\n{(self.directory / 'daemons.log').read_text()}")
            time.sleep(0.2)

    def read_command(self, name, *arguments):
        command = [self.directory / "bin" / name, *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def list_jobs(self):
        """Every job so far in order, as scontrol shows it, with its `rule`."""
        lines = self.read_command("scontrol", "--oneliner", "show", "jobs").splitlines()
        jobs = [dict(word.partition("=")[::2] for word in line.split()) for line in lines]
        return [
            job | {"rule": job["Comment"].removeprefix("rule_").partition("_wildcards")[0]}
            for job in sorted(jobs, key=lambda job: int(job.get("JobId", 0)))
            if "JobId" in job
        ]
