"""A model's keys, as read from a config file."""

import pytest

from gensweep.config.load import load_config
from gensweep.core.errors import UserError


def load_model(directory, settings):
    file = directory / "sweep.yaml"
    file.write_text(
        f"models: {{m: {{source: org/tiny, {settings}}}}}\n"
        "variants: {v: {engine: torch}}\n"
        "workloads: {w: {prompt_tokens: 8, new_tokens: 8}}\n"
    )
    return load_config(file).models["m"]


@pytest.mark.parametrize("written", ["false", "False", '"false"'])
def test_a_template_variable_that_is_false_is_a_boolean(tmp_path, written):
    model = load_model(tmp_path, f"chat_template_kwargs: {{enable_thinking: {written}, a: low}}")
    assert model.chat_template_kwargs == {"enable_thinking": False, "a": "low"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("chat_template_kwargs: {tokenize: true}", "tokenize is set by gensweep"),
        ("merged: true, adapter: org/tiny", "the weights include this adapter"),
    ],
)
def test_contradictory_settings(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        load_model(tmp_path, settings)
