"""`load_results`."""

import pandas as pd
import pytest

import synthetic_results as synthetic
from gensweep.analysis.frames import load_results
from gensweep.core.errors import UserError


def test_tables_hold_the_results_with_nullable_types(tmp_path):
    document = synthetic.build(models=["007"])
    synthetic.break_cell(document, 4)
    document["cells"][0]["top_k"] = 50
    document["details"][0]["outputs"][1]["text"] = "NA"
    synthetic.write(document, tmp_path / "results.json")
    results = load_results(tmp_path)

    cells = results.cells
    assert cells["model"].tolist() == ["007"] * 5
    assert cells["tokens_per_s"].tolist()[:4] == [c["tokens_per_s"] for c in document["cells"][:4]]
    assert cells["tokens_per_s"][4] is pd.NA
    types = cells.dtypes[["samples", "disturbed", "kl", "verdict", "top_k"]]
    assert list(map(str, types)) == ["Int64", "boolean", "Float64", "string", "Int64"]
    assert cells["measured_at"][0] == pd.Timestamp("2027-01-01", tz="UTC")
    assert len(results.samples.merge(cells, on="cell_id")) == 75
    prompt = document["prompt_sets"]["prompts"][1]
    output = results.outputs.loc[1, ["text", "prompt_text", "reference"]]
    assert output.tolist() == ["NA", prompt["text"], prompt["reference"]]
    assert results.answers["cell_id"].tolist() == cells[cells["recommended"]]["cell_id"].tolist()


def test_empty_tables_keep_their_columns(tmp_path):
    document = synthetic.build(variants=synthetic.VARIANTS[:1])
    synthetic.break_cell(document, 0)
    document["samples"] = {column: [] for column in document["samples"]}
    document["answers"][0]["cell"] = None
    results = load_results(synthetic.write(document, tmp_path / "old.json"))
    assert results.samples.empty and results.samples["latency_ms"].dtype == "Float64"
    assert results.outputs.empty and "text" in results.outputs
    assert results.answers["cell_id"][0] is pd.NA


def test_a_directory_without_results_is_named(tmp_path):
    with pytest.raises(UserError, match=r"results\.json"):
        load_results(tmp_path)
