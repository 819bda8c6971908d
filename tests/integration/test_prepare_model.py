"""Random weights follow the config and its overrides, which must build a model."""

import pytest

from gensweep.core.errors import UserError
from gensweep.core.model_files import read_configs
from model_preparation import resolve_model

pytestmark = pytest.mark.slow


def prepare(directory, source, **overrides):
    resolved = resolve_model(directory, source, weights="random", overrides=overrides)
    return read_configs(resolved.directory)[0]


def test_derived_sizes_follow_the_overrides(tmp_path, tiny_model):
    config = prepare(tmp_path, tiny_model("gemma2"), hidden_size=64, num_hidden_layers=3)
    assert (config["head_dim"], config["num_key_value_heads"]) == (16, 2)
    assert config["layer_types"] == ["sliding_attention", "full_attention", "sliding_attention"]


def test_an_override_may_use_transformers_common_name(tmp_path, tiny_model):
    assert prepare(tmp_path, tiny_model("gpt2"), num_hidden_layers=1)["n_layer"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"n_layers": 1}, r"overrides\.n_layers: .* Did you mean 'n_layer'\?"),
        ({"vocab_size": 300}, "the tokenizer has 512 tokens"),
        ({"n_head": 5}, "rejects overrides.*divisible"),
        ({"n_layer": "two"}, "rejects overrides"),
    ],
)
def test_overrides_that_build_no_model(tmp_path, tiny_model, overrides, message):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, tiny_model("gpt2"), **overrides)


def test_large_random_tensors_are_seeded_and_have_the_configs_spread(tiny_model, tmp_path):
    from safetensors.numpy import load_file

    tables = []
    for name in ("first", "second"):
        prepare(tmp_path / name, tiny_model(), vocab_size=40_000)
        (file,) = (tmp_path / name).rglob("model.safetensors")
        tables.append(load_file(file)["lm_head.weight"].ravel())
    assert (tables[0] == tables[1]).all()
    assert tables[0].std() == pytest.approx(0.15, rel=0.01)
    assert (tables[0][:1000] != tables[0][2**21 :][:1000]).all()
