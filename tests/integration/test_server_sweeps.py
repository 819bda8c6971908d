"""Whole sweeps on servers: stubs of known speed and with known faults, and a real llama-server."""

import json

import pytest

from requirements import require_program
from server_fixtures import build_servable_model, build_stub_command, run_stub
from sweeps import FAST, Project

pytestmark = pytest.mark.slow

DATASETS = {"own": {"prompts": ["the cat sat on the mat " * 4, "a dog ran to the sea " * 4]}}
KEY = "sk-never-stored"


def make_stub(flags):
    command = build_stub_command(f"--tokenizer {{model}} {flags}")
    return {"engine": "server", "command": command}


def index_cells(project):
    return {(one["variant"], one["workload"]): one for one in project.read_document()["cells"]}


def test_the_search_finds_each_servers_slots_and_recommends_the_most(tmp_path, tiny_model):
    project = Project(tmp_path)
    speed = "--ttft-ms 200 --tpot-ms 30 --prefix-cache"
    search = {"dataset": "own", "max_new_tokens": 8, "concurrency": "search"}
    project.write(
        models={"m": tiny_model()},
        datasets=DATASETS,
        variants={
            "engine": {"engine": "torch"},
            "four": make_stub(f"--slots 4 {speed}"),
            "six": make_stub(f"--slots 6 {speed}") | {"price_per_hour": 3.6},
        },
        workloads={"w": search | {"constraints": {"ttft_p95_ms": 350}}},
        measure=FAST | {"requests": 60},
    )
    stderr = project.run().stderr
    engine, four, six = index_cells(project).values()
    assert engine["reason"] == "concurrency needs a server, such as llama-server"
    assert (four["concurrency"], four["baseline"], six["concurrency"]) == (4, True, 6)
    assert four["why_not"] == "holds less load than six"
    assert "Use six: it holds 6 users within your limits." in stderr
    assert six["cost_per_1k_requests"] == pytest.approx(1 / six["requests_per_s"], rel=1e-4)
    assert six["cached_share"] < 0.2  # two prompts, each sent dozens of times
    requests = [row for row in project.read_rows(file="samples.csv") if row["phase"] == "timed"]
    assert len(requests) == 120


def test_a_faulty_server_is_found_out_and_costs_only_its_cell(tmp_path, tiny_model):
    project, fast = Project(tmp_path), "--ttft-ms 1 --tpot-ms 1"
    causes = {
        f"{fast} --truncate-prompts 8": "read 8 of a prompt's 32 tokens",
        f"{fast} --ignore-forced-length": "when asked for exactly 8",
        f"{fast} --fault 503": "503",
        f"{fast} --fault die --fault-after 9": "status 3",
        f"{fast} --fault hang --fault-after 9": "the server hung",
        "--no-such-flag": "status 2",
    }
    variants = {
        "sound": make_stub("--ttft-ms 30 --tpot-ms 5"),
        "dropping": make_stub(f"{fast} --fault 429 --fault-share 0.2"),
        **{f"v{index}": make_stub(flags) for index, flags in enumerate(causes)},
    }
    workloads = {"w": {"prompt_tokens": 32, "new_tokens": 8, "concurrency": 2}}
    project.write(
        models={"m": tiny_model()},
        variants=variants,
        workloads=workloads,
        confirm=True,
        measure=FAST | {"call_timeout": 4},
    )
    project.run(status=1)
    sound, dropping, *failed = index_cells(project).values()
    assert sound["recommended"] and dropping["tokens_per_s"] > sound["tokens_per_s"]
    assert dropping["error_share"] == pytest.approx(0.2) and "429" in dropping["why_not"]
    for cell, cause in zip(failed, causes.values(), strict=True):
        assert cell["status"] == "failed" and cause in cell["reason"]


def test_an_endpoint_is_timed_on_every_run_within_its_cap_and_its_key_is_stored_nowhere(
    tmp_path, tiny_model
):
    project = Project(tmp_path)
    project.environment["MY_KEY"] = KEY
    with run_stub(f"--api-key {KEY} --ttft-ms 100 --tokenizer {tiny_model()}") as url:
        config = {
            "models": {"m": tiny_model()},
            "datasets": DATASETS,
            "variants": {"v": {"engine": "server", "url": url, "api_key_env": "MY_KEY"}},
            "workloads": {"w": {"dataset": "own", "max_new_tokens": 4, "request_rate": 40}},
        }
        project.write(**config, measure=FAST | {"max_endpoint_requests": 50})
        assert "raise measure.max_endpoint_requests" in project.run(status=2).stderr
        project.write(**config, measure=FAST | {"requests": 20})
        assert f"requests go to {url}" in project.run().stderr
    assert index_cells(project)["v", "w"]["requests"] == 20
    assert "timings             1 to do" in project.run("-n").stderr
    assert not any(KEY.encode() in f.read_bytes() for f in tmp_path.rglob("*") if f.is_file())


def test_one_table_and_one_judge_for_engines_and_servers(tmp_path):
    require_program("llama-server")
    project = Project(tmp_path)
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (tmp_path / "reply.json").write_text(json.dumps(schema | {"additionalProperties": False}))
    own = {"dataset": "own", "max_new_tokens": 12}
    build_servable_model(tmp_path / "model")
    project.write(
        models={"m": "model"},
        datasets=DATASETS,
        variants={
            "torch": {"engine": "torch"},
            "llama": {"engine": "llama-server", "precision": "fp32"},
            "babbling": make_stub("--ttft-ms 1 --tpot-ms 0"),
        },
        workloads={
            "batch": own | {"batch_size": 2},
            "users": own | {"concurrency": 2},
            "json": own | {"json_schema": "reply.json", "max_new_tokens": 40},
        },
        measure=FAST | {"requests": 10},
        quality={"min_top1": 0.7},  # which the timed outputs settle
    )
    project.run(status=1)
    cells, outputs = index_cells(project), project.read_document()["details"]
    assert [output["text"] for output in outputs[0]["outputs"]] == [
        output["text"] for output in outputs[1]["outputs"]
    ]
    for workload in ("batch", "users", "json"):
        assert cells["llama", workload]["quality_gate"] == "pass"
        assert workload == "json" or cells["babbling", workload]["quality_gate"] == "fail"
    assert "does not match json_schema" in cells["babbling", "json"]["reason"]
    assert cells["llama", "users"]["quality_prompts"].startswith("10 timed")
    assert cells["llama", "users"]["recommended"] and cells["llama", "users"]["peak_rss_mb"] > 10
    assert all(output["text"].lstrip().startswith("{") for output in outputs[7]["outputs"])
