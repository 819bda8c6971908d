"""Limits are found under the process's own group, in both versions."""

import pytest

from gensweep.core import cgroups

VERSION_1 = {
    "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": "300000",
    "cpu,cpuacct/slurm/job/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/slurm/memory.limit_in_bytes": "4096",
}
VERSION_2 = {
    "slurm/job/cpu.max": "max 100000",
    "slurm/cpu.max": "350000 100000",
    "slurm/job/memory.max": "4096",
    "memory.max": "max",
    "other/memory.max": "1",
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("3:cpu,cpuacct:/slurm/job\n2:memory:/slurm/job", VERSION_1), ("0::/slurm/job", VERSION_2)],
)
def test_limits_of_the_group_and_its_ancestors(tmp_path, monkeypatch, membership, files):
    for name, content in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    assert (cgroups.list_cpu_limits(), cgroups.list_memory_limits()) == ([3], [4096])
