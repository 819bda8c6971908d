"""From a profile's settings to allocations and cache keys, and the relay of what jobs say."""

import io
import random
import re

import pytest
import yaml

from gensweep.core import machine
from gensweep.core.errors import UserError
from gensweep.core.paths import PIPELINE
from gensweep.launch import cluster
from gensweep.launch.cluster import JobRequirements, Profile
from gensweep.launch.relay import Relay

TIMED_CPU, TIMED_GPU = JobRequirements(timed=True, gpus=0), JobRequirements(timed=True, gpus=1)


def describe_hardware(name="one", default_partition="main", **settings):
    return Profile.read(settings).describe_hardware(name, default_partition)


def test_every_setting_that_the_profile_suggests_is_one_that_is_read():
    text = (PIPELINE / "profiles" / "slurm" / "config.yaml").read_text()
    settings = yaml.safe_load(re.sub(r"(?m)^  # (?=\w+: )", "  ", text))["default-resources"]
    assert settings.pop("slurm_account")  # the executor reads this one itself
    assert {name: str(value) for name, value in settings.items()}.items() <= vars(
        Profile.read(settings)
    ).items()
    assert {"gpu_model", "timed_partition"} <= settings.keys()


@pytest.mark.parametrize("work", [TIMED_CPU, TIMED_GPU])
def test_timed_jobs_take_a_whole_node_by_default_and_keep_the_users_options(work):
    resources = Profile.read({"slurm_extra": "'--nice=5'"}).get_resources(work)
    assert resources["slurm_extra"] == "--nice=5 --exclusive"
    assert resources["cpus_per_task"] < 0


def test_only_jobs_that_need_a_gpu_ask_for_one():
    profile = Profile(slurm_partition="a", timed_partition="b", gpu_partition="c", gpu_model="h100")
    kinds = (JobRequirements(False, 0), TIMED_CPU, JobRequirements(False, 1))
    asked = [profile.get_resources(work) for work in kinds]
    assert [(one["slurm_partition"], one["gpu"], one["gpu_model"]) for one in asked] == [
        ("a", None, None),
        ("b", None, None),
        ("c", 1, "h100"),
    ]


@pytest.mark.parametrize(
    ("change", "affected"),
    [
        ({"name": "two"}, {"cpu", "gpu"}),
        ({"default_partition": "newer"}, {"cpu", "gpu"}),
        ({"slurm_partition": "other"}, {"cpu", "gpu"}),
        ({"constraint": "avx512"}, {"cpu", "gpu"}),
        ({"slurm_extra": "--nodelist=n1"}, {"cpu", "gpu"}),
        ({"timed_partition": "whole"}, {"cpu"}),
        ({"gpu_model": "h100"}, {"gpu"}),
        ({"gpu_allocation": "gpu"}, {"gpu"}),
        ({"slurm_partition": "main"}, set()),
        ({"slurm_account": "mine", "cpus_per_job": 16}, set()),
    ],
)
def test_timings_are_keyed_by_just_the_settings_that_choose_their_hardware(change, affected):
    before, after = describe_hardware(), describe_hardware(**change)
    assert {kind for kind in before if before[kind] != after[kind]} == affected


def test_the_cpus_beside_a_single_gpu_key_its_timings():
    few, many = (describe_hardware(gpu_allocation="gpu", cpus_per_job=cpus) for cpus in (2, 16))
    assert few["gpu"] != many["gpu"]


@pytest.mark.parametrize(
    "settings",
    [{"gpu_allocation": "half"}, {"gpu_partiton": "a"}, {"gres": "gpu:1"}, {"cpus_per_job": 0}],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(UserError, match=f"default-resources.{next(iter(settings))}"):
        Profile.read(settings)


def test_hardware_cannot_be_changed_where_the_cache_key_would_miss_it():
    cluster.check_overrides(
        {"measure_speed": {"runtime": 5}, "export_artifact": {"constraint": "a"}}
    )
    with pytest.raises(UserError, match="slurm_partition for measure_speed"):
        cluster.check_overrides({"measure_speed": {"slurm_partition": "other"}})


def test_a_directory_that_the_executor_would_misquote_is_refused(tmp_path):
    cluster.check_directory(tmp_path / "my clüster")
    with pytest.raises(UserError, match="another directory"):
        cluster.check_directory(tmp_path / "it's $x")


def test_without_slurm_a_sweep_can_be_looked_at_but_not_run(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cluster.get_cluster_info(required=False) == ("", "")
    with pytest.raises(UserError, match="login node"):
        cluster.get_cluster_info(required=True)


def test_the_last_attempt_knows_that_it_is_the_last(monkeypatch):
    monkeypatch.setenv(cluster.RETRIES, "")
    cluster.allow_retries(2)
    assert [cluster.count_retries_left(attempt) for attempt in (1, 2, 3)] == [2, 1, 0]


def test_a_task_uses_no_more_cores_than_slurm_gave_it(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert machine.count_physical_cores() == 1


@pytest.mark.parametrize("seed", range(5))
def test_each_line_is_relayed_once_and_whole_however_its_bytes_arrive(tmp_path, seed):
    draw, terminal = random.Random(seed), io.StringIO()
    relay = Relay(terminal)
    relay.logs = tmp_path
    (tmp_path / "stage").mkdir()
    lines = {job: [f"{job} {n}: 1×8 tokens" for n in range(10)] for job in "ab"}
    unsent = {job: bytearray("\n".join([*said, ""]).encode()) for job, said in lines.items()}
    while any(unsent.values()):
        job, size = draw.choice("ab"), draw.randint(1, 30)
        with (tmp_path / "stage" / f"{job}.log.stderr").open("ab") as file:
            file.write(unsent[job][:size])
        del unsent[job][:size]
        relay.flush_lines()
    shown = terminal.getvalue().splitlines()
    assert sorted(shown, key=lambda line: line[0]) == lines["a"] + lines["b"]
