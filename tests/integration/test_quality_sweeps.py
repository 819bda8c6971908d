"""Whole sweeps of variants that are wrong only in the way in which they are timed."""

import json

import pytest

from sweeps import FAST, Project

pytestmark = pytest.mark.slow

ENGINE = """
import torch
from gensweep.engines.torch.engine import Torch

class Faulty(Torch):
    precisions = {}

    @classmethod
    def export(cls, source, target, setup):
        return None

    def generate(self, prompts, decoding, mark):
        rows = super().generate(prompts, decoding, mark)
        return [
            [t if self.is_right(len(prompts), prompt, n) else 3 + n for n, t in enumerate(row)]
            for prompt, row in zip(prompts, rows)
        ]

    def is_right(self, batch_size, prompt, position):
        return not self.setup.options or (batch_size == 1 and len(prompt) + position < 100)
"""
WORKLOADS = {
    "short": {"dataset": "d", "max_new_tokens": 8},
    "batch": {"dataset": "d", "max_new_tokens": 8, "batch_size": 2},
    "sampled": {"dataset": "d", "max_new_tokens": 8, "batch_size": 2, "temperature": 0.7},
    "beams": {"dataset": "d", "max_new_tokens": 8, "batch_size": 2, "num_beams": 2},
    "long_prompt": {"prompt_tokens": 150, "new_tokens": 8},
    "long_output": {"prompt_tokens": 8, "new_tokens": 110},
}


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_model):
    project = Project(tmp_path_factory.mktemp("judged"))
    (project.directory / "engine.py").write_text(ENGINE)
    sound = {"engine": "engine.py:Faulty", "threads": 1}
    project.config = {
        "models": {"m": tiny_model()},
        "datasets": {"d": {"prompts": ["secret one", "two", "three"]}},
        "variants": {"sound": sound, "faulty": sound | {"options": {"faulty": True}}},
        "workloads": WORKLOADS,
        "measure": FAST,
    }
    project.write(**project.config, quality=True)
    project.run()
    project.first_rows = project.read_rows()
    return project


def test_each_cell_is_judged_on_its_own_outputs(project):
    gates = {(row["variant"], row["workload"]): row["quality_gate"] for row in project.first_rows}
    assert [gates["sound", workload] for workload in WORKLOADS] == ["pass"] * 6
    assert [gates["faulty", workload] for workload in list(WORKLOADS)[1:]] == ["fail"] * 5
    recommended = {row["workload"] for row in project.first_rows if row["recommended"] == "true"}
    assert recommended == set(WORKLOADS)


def test_too_few_timed_positions_get_more_evidence(project):
    row = project.first_rows[0]
    assert int(row["quality_positions"]) > 100 > float(row["output_tokens"])
    assert (row["top1_agreement"], row["gross_error_outputs"]) == ("1", "0")
    assert float(row["kl"]) < 1e-6
    prompts = project.read_document()["prompt_sets"][
        project.read_document()["details"][0]["prompt_set"]
    ]
    assert all(prompt["source_output"] for prompt in prompts)


def test_a_new_threshold_judges_nothing_again(project):
    def list_entries():
        return {file: file.stat().st_mtime_ns for file in project.cache.rglob("entry.json")}

    before = list_entries()
    project.write(**project.config, quality={"level": "balanced", "min_top1": 0.5})
    project.run()
    assert list_entries() == before
    assert project.read_document()["min_top1"] == 0.5


def test_a_baseline_holds_no_text_or_path_and_still_compares(project):
    project.run_command("baseline", "results/sweep", "-o", "baseline.json")
    text = (project.directory / "baseline.json").read_text()
    assert "secret" in json.dumps(project.read_document())
    assert "secret" not in text
    assert str(project.directory.parent) not in text
    done = project.run_command("compare", "baseline.json", "results/sweep", "--format", "json")
    comparison = json.loads(done.stdout)
    assert comparison["differences"] == []
    assert [cell["remarks"] for cell in comparison["cells"]] == [["the same timing in both"]] * 12
    done = project.run_command(
        "baseline", "results/sweep", "-o", "results/sweep/results.json", status=2
    )
    assert "holds a sweep's full results" in done.stderr
