"""What a valid config means, however it is spelt or saved."""

import json

import jsonschema
import pytest
import yaml

from gensweep.config.load import load_config
from gensweep.config.sweep import Quality
from gensweep.plan.naming import CellNamer
from gensweep.plan.points import count_points, expand_axes
from locations import ROOT

SHIPPED = [ROOT / "config.yaml", *sorted((ROOT / "examples").glob("*.yaml"))]
SCHEMA = json.loads((ROOT / "config.schema.json").read_bytes())


def render_config(variant="engine: torch", workload="", rest=""):
    return (
        "models: {m: org/model}\n"
        "datasets: {d: {prompts: [007, no, 1e3, Café]}}\n"
        f"variants:\n  v: {{{variant}}}\n"
        f"workloads:\n  w: {{dataset: d, {workload}}}\n{rest}\n"
    )


@pytest.fixture
def load(tmp_path):
    def load(content, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(content.encode(encoding))
        return load_config(tmp_path / "mine.yaml")

    return load


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        *[("precision", name, "fp16") for name in ("FP16", "float16", "torch.float16", "half")],
        *[("precision", name, "int8") for name in ("INT8", "8bit", "8-bit")],
        ("precision", "BFloat16", "bf16"),
        ("precision", "Q4_K_M", "q4_k_m"),
        ("precision", "int8-dynamic", "int8_dynamic"),
        ("engine", "PyTorch", "torch"),
        ("engine", "llama.cpp", "llamacpp"),
        ("device", "CUDA:2", "cuda:2"),
        ("threads", "Auto", None),
        ("compile", "yes", True),
        ("speculate", "false", None),
    ],
)
def test_common_spellings(load, key, written, meant):
    variant = ", ".join(f"{k}: {v}" for k, v in {"engine": "torch", key: written}.items())
    assert getattr(load(render_config(variant)).variants["v"], key) == [meant]


def test_text_stays_text_and_numbers_become_numbers(load):
    options = "engine: onnxruntime, options: {block_size: 32, symmetric: false, algorithm: rtn}"
    config = load(render_config(options, rest="quality: {max_kl: 1e-3}"))
    assert config.datasets["d"].prompts == ["007", "no", "1e3", "Café"]
    assert config.quality.max_kl == 0.001
    expected = {"block_size": [32], "symmetric": [False], "algorithm": ["rtn"]}
    assert config.variants["v"].options == expected
    assert config.name == "mine"


@pytest.mark.parametrize(
    ("written", "meant"),
    [("1.2.3e4", "1.2.3e4"), (".e4", ".e4"), ("0x_", "0x_"), ("1e4", 10000.0), ("'1'", "1")],
)
def test_a_free_form_value_is_a_number_only_if_it_parses(load, written, meant):
    model = f"{{source: org/model, weights: random, overrides: {{v: {written}}}}}"
    overrides = load(render_config().replace("org/model", model)).models["m"].overrides
    assert overrides == {"v": meant}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(load, encoding):
    assert load(render_config().replace("\n", "\r\n"), encoding) == load(render_config())


def test_only_false_turns_the_gate_off(load):
    assert load(render_config(rest="quality:\n  # min_top1: 0.9\nmeasure:\nname:")) == load(
        render_config()
    )
    assert load(render_config(rest="quality: true")).quality == Quality()
    assert load(render_config(rest="quality: false")).quality is None


def test_false_turns_references_off(load):
    config = load(render_config().replace("Café]", "Café], reference: false"))
    assert config.datasets["d"].reference is False


def test_anchors_and_merges(load):
    base = "v: &base {engine: onnxruntime, threads: 2}\n  u: {<<: *base, threads: 4}"
    merged = load(render_config().replace("v: {engine: torch}", base)).variants["u"]
    assert (merged.engine, merged.threads) == (["onnxruntime"], [4])


def test_paths_start_at_the_config(load, tmp_path):
    (tmp_path / "org" / "model").mkdir(parents=True)
    config = load(render_config(rest="cache_dir: ../shared"))
    assert config.models["m"].source == str(tmp_path / "org" / "model")
    assert config.cache_dir == tmp_path.parent / "shared"


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_the_resolved_config_in_the_results_loads_as_the_same_config(load, file):
    config = load_config(file)
    assert load(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)) == config


def test_points_that_do_the_same_work_are_one(load):
    workload = load(render_config(workload="temperature: [0, 1], seed: [1, 2]")).workloads["w"]
    assert count_points(workload) == 4
    points = [(point["temperature"], point["seed"]) for point in expand_axes("w", workload)]
    assert points == [(0, 0), (1, 1), (1, 2)]


def test_every_point_of_an_axis_has_its_own_label(load):
    kinds = "[none, self, {draft: self, max_draft: 4}, {draft: self, ngram: false}]"
    variant = load(render_config(f"engine: torch, speculate: {kinds}")).variants["v"]
    assert [point.format_label() for point in expand_axes("v", variant)] == [
        "v speculate=none",
        "v speculate=self",
        "v speculate=self max_draft=4",
        "v speculate=self ngram=False",
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"workload": "chat_template: false"},
        {"variant": "engine: onnxruntime, options: {symmetric: false}"},
    ],
)
def test_a_setting_of_false_is_another_cell_than_an_unset_one(load, tmp_path, change):
    from fakes import RUNNER
    from gensweep.specs.cells import Cell

    def get_cell_id(**settings):
        config = load(render_config(**{"variant": "engine: onnxruntime", **settings}))
        points = expand_axes("v", config.variants["v"]), expand_axes("w", config.workloads["w"])
        cell = Cell(
            "", "", "", RUNNER, batch_size=1, num_beams=1, constraints={}, random_weights=False
        )
        return CellNamer(config, tmp_path, {}).name_cells("m", *points, [[cell]])[0].cell.id

    assert get_cell_id() == get_cell_id(workload="chat_template: auto") != get_cell_id(**change)


@pytest.mark.parametrize("file", SHIPPED, ids=lambda file: file.name)
def test_the_schema_accepts_every_shipped_config(file):
    jsonschema.validate(yaml.safe_load(file.read_bytes()), SCHEMA)


@pytest.mark.parametrize(
    "change",
    [
        {"rest": "mesure: {}"},
        {"rest": "quality: {min_top: 0.9}"},
        {"variant": "engine: torch, precison: int8"},
        {"variant": "engine: torch, speculate: {drat: self}"},
        {"variant": "engine: torch, threads: [1, 0]"},
        {"workload": "batch_size: 0"},
        {"workload": "top_p: 1.5"},
        {"rest": "measure: {target_ci: 3}"},
    ],
    ids=str,
)
def test_the_schema_rejects_unknown_keys_and_bad_sizes(change):
    def plan_document(**settings):
        return yaml.safe_load(render_config(**settings).replace("007, no, 1e3, ", ""))

    jsonschema.validate(plan_document(), SCHEMA)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(plan_document(**change), SCHEMA)
