"""When the plan counts a job as done, and which files decide a plug-in's key."""

import os

from gensweep.config.dataset import Dataset
from gensweep.config.load import load_config
from gensweep.core.errors import EngineFailure
from gensweep.plan.fingerprints import FileDigests, digest_plugin
from gensweep.plan.graph import Graph
from gensweep.plan.options import RunOptions
from gensweep.plan.prompts import plan_sample
from gensweep.plan.sweep import plan_sweep
from gensweep.store import code_digest
from gensweep.store.cache import build_entry
from locations import ROOT


def test_results_are_stale_once_another_sweep_rebuilds_an_entry_that_had_failed(tmp_path):
    def raise_error(_):
        raise EngineFailure("it crashed")

    entry, graph = tmp_path / "entry", Graph(tmp_path / "jobs")
    scoring = graph.add("measure_quality", "m", {}, entries=[entry])
    results = graph.add("aggregate", "m", {}, [scoring])
    graph.mark_pending(frozenset())
    graph.write()
    build_entry(entry, raise_error)
    graph.get_manifest(results).write_text("{}")
    os.utime(graph.get_manifest(results), (1, 1))

    build_entry(entry, lambda _: "mended")
    graph.mark_pending(frozenset())
    graph.write()
    assert (scoring.pending, results.pending) == (False, True)

    graph.get_manifest(results).write_text("{}")
    graph.mark_pending(frozenset())
    graph.write()
    assert not results.pending


def test_a_plug_ins_key_follows_the_modules_that_it_imports_and_no_others(tmp_path):
    sources = {"engine": "import kernels", "kernels": "from tables import x", "tables": "", "z": ""}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)

    def compute_key_after_edit(name):
        (tmp_path / f"{name}.py").write_text(f"{sources[name]}\nedited = True")
        for function in (digest_plugin, code_digest._digest_file):
            function.cache_clear()
        return digest_plugin(tmp_path / "engine.py")

    first = digest_plugin(tmp_path / "engine.py")
    assert compute_key_after_edit("z") == first != compute_key_after_edit("tables")


def test_a_datasets_directory_means_the_same_wherever_it_lies(tmp_path):
    def compute_content_key(name, rows):
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.jsonl").write_text(rows)
        dataset = Dataset(hub=str(tmp_path / name))
        return plan_sample(dataset, Graph(tmp_path), tmp_path, FileDigests(tmp_path)).content

    assert (
        compute_content_key("here", '"a"')
        == compute_content_key("there", '"a"')
        != compute_content_key("edited", '"b"')
    )


def test_cell_ids_of_a_released_config_are_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = ROOT / "tests" / "fixtures" / "released.yaml"
    cells = [one.cell for one in plan_sweep(load_config(file), file, RunOptions()).plan.listings]
    assert " ".join(cell.id for cell in cells) == (
        "0a361d1c3bed b930531e4aa6 57b58f628078 7bd0f0125407 d3e940da75f0 "
        "96aa46af09f0 710e1f7a1baa 6f92e87b726a d20d9bf82575"
    )
