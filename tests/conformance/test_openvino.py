"""OpenVINO's own failure modes. What every engine must do is in test_engines.py."""

import functools
import json
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import engine_environments
from conformance_exports import export_model
from conformance_process import ignore_mark
from gensweep.core.errors import UserError
from gensweep.core.model_files import read_configs
from gensweep.core.variables import build_engine_variables
from gensweep.engines import get_unsupported_reason
from gensweep.engines.base import Decoding, Setup
from gensweep.engines.model_info import parse_model_info
from gensweep.engines.openvino import session as session_module
from gensweep.engines.openvino.engine import OpenVino
from gensweep.engines.openvino.exporter import MODEL_TYPES

pytestmark = pytest.mark.slow

PROMPT = list(range(100, 120))

# Counts the messages that reach the telemetry sender, which is replaced so that none can leave.
COUNT_TELEMETRY = """
from openvino_telemetry.utils.sender import TelemetrySender
messages = []
TelemetrySender.send = lambda self, backend, message: messages.append(message)
{}
print(len(messages))
"""
SEND_NNCF_EVENT = """
from nncf.telemetry import telemetry
telemetry.send_event("compression", "start", "int8")
"""
LIST_UNKNOWN_MODEL_TYPES = """
import sys
from optimum.exporters.openvino import model_configs  # registers them
from optimum.exporters.tasks import TasksManager
get_tasks = TasksManager.get_supported_tasks_for_model_type
library = {"library_name": "transformers"}
print([
    model_type for model_type in sys.argv[1:]
    if "text-generation-with-past" not in get_tasks(model_type, "openvino", **library)
])
"""


@pytest.fixture(scope="module")
def artifact(tiny_model, tmp_path_factory):
    engine_environments.make_importable("openvino")

    @functools.cache
    def export(precision="fp32", model_type="llama", **overrides):
        source, target = tiny_model(model_type, **overrides), tmp_path_factory.mktemp("openvino")
        setup = Setup(parse_model_info(*read_configs(source)), precision)
        export_model("openvino", source, target, setup)
        return target, setup

    return export


def load_engine(path, setup, **changes):
    engine = OpenVino()
    engine.load(path, replace(setup, **changes))
    return engine


def test_fp32_is_fp32_in_the_session_and_in_the_pipeline(artifact):
    import openvino

    path, setup = artifact()
    exact = {"inference_precision": "f32", "kv_cache_precision": "f32", "activation_group_size": 0}
    for role in ("plain", "target"):
        assert load_engine(path, setup, role=role).settings() == {"threads": 1, **exact}

    def compute_log_probability_error(**options):
        """The pipeline reports no settings, so its beam score is held against the session's."""
        engine = load_engine(path, setup, options=options)
        config = engine._build_generation_config(Decoding(12, num_beams=2), seed=0)
        (result,) = engine._pipeline.generate([openvino.Tensor(np.array([PROMPT]))], [config])
        tokens = result.m_generation_ids[0]
        steps = zip(load_engine(path, setup).forced_logits(PROMPT, tokens), tokens, strict=True)
        expected = np.mean([row[token] - np.logaddexp.reduce(row) for row, token in steps])
        return abs(result.m_scores[0] - expected)

    assert (
        compute_log_probability_error()
        < 1e-5
        < compute_log_probability_error(kv_cache_precision="f16")
    )


def test_the_scheme_is_read_from_the_graph(artifact):
    path, setup = artifact("int4")
    exported = OpenVino.inspect(path, setup)
    assert exported.scheme == (
        "int4 weights, asymmetric, group 64 (82%) + int8 weights, asymmetric, per channel (18%)"
    )
    assert exported.quantized_share == 1
    mislabelled = OpenVino.inspect(artifact()[0], setup)
    assert (mislabelled.scheme, mislabelled.quantized_share) == ("fp32 weights", 0)
    assert mislabelled.promised_share == 1


def test_each_role_builds_only_the_model_it_uses(artifact):
    plain = load_engine(*artifact())
    plain.generate([PROMPT], Decoding(2), ignore_mark)
    plain.settings()
    assert "_stateful" not in vars(plain)
    draft = load_engine(*artifact(), role="draft")
    draft.session(PROMPT, 2).append([5])
    assert "_pipeline" not in vars(draft)


def test_a_large_batch_is_prefilled_in_one_step(artifact):
    rows = []
    load_engine(*artifact()).generate(
        [PROMPT * 10] * 4, Decoding(3, True), lambda r, n: rows.append(r)
    )
    assert rows == [0, 1, 2, 3] * 3


@pytest.mark.parametrize("model", [{}, {"model_type": "gemma2", "sliding_window": 8}], ids=str)
def test_rewinding_leaves_no_trace_whether_it_masks_or_cuts(artifact, monkeypatch, model):
    monkeypatch.setattr(session_module, "MAX_MASKED", 6)
    engine = load_engine(*artifact(**model), role="target")
    random = np.random.default_rng(0)
    session, kept = engine.session(PROMPT, 64), list(PROMPT)
    for _ in range(10):
        tokens = random.integers(3, 500, 5).tolist()
        session.append(tokens)
        expected = engine.session(kept + tokens, 1).logits()
        np.testing.assert_allclose(session.logits(), expected, atol=1e-4)
        forgotten = int(random.integers(0, 6))
        session.rewind(forgotten)
        kept += tokens[: 5 - forgotten]


def test_the_generation_config_of_a_users_artifact_has_no_effect(artifact, tmp_path):
    path, setup = artifact()
    (expected,) = load_engine(path, setup).generate([PROMPT], Decoding(8), ignore_mark)
    copy = shutil.copytree(path, tmp_path / "copy")
    config = {"eos_token_id": expected[:2], "do_sample": True, "repetition_penalty": 3.0}
    (copy / "generation_config.json").write_text(json.dumps(config))
    for eos_ids in (setup.model.eos_ids, ()):
        engine = load_engine(copy, setup, model=replace(setup.model, eos_ids=eos_ids))
        assert engine.generate([PROMPT], Decoding(8), ignore_mark) == [expected]


@pytest.mark.parametrize("for_export", [False, True])
def test_telemetry_is_off_even_for_a_user_who_consented(tmp_path, for_export):
    python = engine_environments.get_environment("openvino", for_export).python
    script = COUNT_TELEMETRY.format(SEND_NNCF_EVENT if for_export else "import openvino_genai")
    consent = tmp_path / "intel" / "openvino_telemetry"
    consent.parent.mkdir()
    consent.write_text("1")

    def capture_messages(environment):
        environment = {"HOME": str(tmp_path), "PATH": os.defpath, **environment}
        output = subprocess.check_output([python, "-c", script], env=environment)
        return int(output.split()[-1])

    assert capture_messages(build_engine_variables(threads=1)) == 0
    assert list(consent.parent.iterdir()) == [consent]
    assert consent.read_text() == "1"
    assert capture_messages({}) > 0, "without our environment, the library reports"


def test_every_declared_architecture_is_known_to_the_exporter():
    python = engine_environments.get_environment("openvino", for_export=True).python
    command = [python, "-c", LIST_UNKNOWN_MODEL_TYPES, *MODEL_TYPES]
    output = subprocess.check_output(command, env=os.environ | build_engine_variables(1), text=True)
    assert output.splitlines()[-1] == "[]"


def test_what_it_cannot_do_is_refused_with_the_reason(artifact, tmp_path):
    path, setup = artifact()
    mamba = replace(setup, model=replace(setup.model, model_type="mamba"))
    assert "mamba" in get_unsupported_reason(OpenVino, mamba)
    inexact = replace(setup, options={"kv_cache_precision": "u8"})
    assert "kv_cache_precision" in get_unsupported_reason(OpenVino, inexact)
    assert "force a length" in get_unsupported_reason(
        OpenVino, setup, Decoding(4, True, num_beams=2)
    )
    with pytest.raises(UserError, match="cuda"):
        load_engine(path, setup, device="cuda")
    with pytest.raises(UserError, match=r"has no openvino_model\.xml"):
        load_engine(tmp_path, setup)
