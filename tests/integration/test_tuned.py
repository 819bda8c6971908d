"""`precision: tuned` in a sweep."""

import json

import pytest

from gensweep.core.records import Evidence
from gensweep.specs.targets import Export
from gensweep.store.cache import read_record
from sweeps import Project

pytestmark = pytest.mark.slow


def test_the_gate_judges_no_record_that_calibrated_the_export(tiny_model, tmp_path):
    project = Project(tmp_path)
    lines = (json.dumps({"prompt": f"What is {number} squared?"}) for number in range(6))
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    project.write(
        models={"tiny": tiny_model()},
        datasets={"own": {"path": "prompts.jsonl", "sample": 2}},
        variants={"mix": {"engine": "onnxruntime", "precision": "tuned", "threads": 1}},
        workloads={"short": {"dataset": "own", "max_new_tokens": 2}},
        quality={"min_top1": 0.6},  # which 4 timed positions cannot settle
    )
    project.run()
    (row,) = project.read_rows()
    assert row["scheme"].endswith("calibrated on 2 dataset and 30 built-in prompts")
    assert "int4" in row["scheme"]
    (export,) = project.cache.glob("export_artifact/*/")
    calibrated = set(read_record(export, Export).calibration_records)
    entries = [*project.cache.glob("measure_speed/*/evidence-*/")]
    entries += project.cache.glob("measure_quality/*/*/")
    judged = {one.record for entry in entries for one in read_record(entry, Evidence).greedy}
    assert judged & set(range(6)) == set(range(6)) - calibrated
