"""`forced_bos_token_id`, which selects the language of M2M100, NLLB and mBART, on every path."""

from dataclasses import replace

import numpy as np
import pytest

from conformance_exports import make_setup
from conformance_models import Reference, make_prompts
from conformance_process import ignore_mark, load_engine
from gensweep.engines import get_unsupported_reason, load_engine_class
from gensweep.engines.base import Decoding
from gensweep.worker.clock import time_call
from gensweep.worker.divergence import compute_kl_sum
from gensweep.worker.speculation.loop import Speculator

pytestmark = pytest.mark.slow

LANGUAGE = 77
PROMPTS = make_prompts([9, 4, 14])
SAMPLED = Decoding(6, temperature=1.5, top_k=20, top_p=0.9)


@pytest.fixture(scope="module")
def reference(tiny_model):
    from transformers import AutoModelForSeq2SeqLM

    source = tiny_model("m2m_100", forced_bos_id=LANGUAGE)
    model = AutoModelForSeq2SeqLM.from_pretrained(source)
    reference = Reference(source, make_setup(source).model, model)
    assert reference.generate(PROMPTS, Decoding(1), forced_bos_token_id=None) != [[LANGUAGE]] * 3
    return reference


@pytest.fixture(scope="module", params=["torch", "ctranslate2"])
def artifact(request, reference, tmp_path_factory):
    path, setup = reference.directory, make_setup(reference.directory)
    if request.param != "torch":
        path = tmp_path_factory.mktemp(request.param)
        load_engine_class(request.param).convert(reference.directory, path, setup)
    return load_engine(request.param, path, setup), path, setup


@pytest.mark.parametrize(
    "decoding",
    [Decoding(1), Decoding(8), Decoding(8, force_length=True), Decoding(8, num_beams=4)],
    ids=["first", "greedy", "forced_length", "beams"],
)
def test_outputs_equal_transformers(reference, artifact, decoding):
    result = time_call(artifact[0], PROMPTS, decoding, reference.info.eos_ids)
    assert result["outputs"] == reference.generate(PROMPTS, decoding)
    assert {row[0] for row in result["outputs"]} == {LANGUAGE}
    assert decoding.num_beams > 1 or all(result["times"])


def test_the_snippet_forces_the_token(reference, artifact):
    engine, path, setup = artifact
    names = {"ids": PROMPTS[0]}
    exec(engine.snippet(path, setup), names)
    assert [names["new_ids"]] == reference.generate(PROMPTS[:1], Decoding(32))


@pytest.mark.parametrize("decoding", [Decoding(6), SAMPLED], ids=["greedy", "sampled"])
def test_the_source_pass_requires_the_token(reference, artifact, decoding):
    from gensweep.worker.source_pass import SourceModel

    engine, prompt = artifact[0], PROMPTS[0]
    source = SourceModel(reference.model, reference.info, None)
    (output,) = engine.generate([prompt], decoding, ignore_mark)
    scores = source.judge(prompt, output, decoding, len(output))
    assert output[0] == LANGUAGE
    assert max(scores["gaps"]) < 1e-3
    assert all(np.isfinite(values).all() for values in scores.values())
    assert compute_kl_sum(engine, prompt, output, scores["ids"], scores["probabilities"]) < 1e-4
    assert source.judge(prompt, [LANGUAGE + 1, *output[1:]], decoding, 0)["gaps"][0] > 100


def test_speculation_forces_the_token(reference):
    setup = make_setup(reference.directory)
    target, draft, assisted = (
        load_engine("torch", reference.directory, replace(setup, role=role))
        for role in ("target", "draft", "plain")
    )
    assisted.assist(draft, max_draft=3)
    for engine in (Speculator(target, draft, setup.model, 3, True), assisted):
        rows = engine.generate(PROMPTS[:1], Decoding(8), ignore_mark)
        assert rows == reference.generate(PROMPTS[:1], Decoding(8))


@pytest.mark.parametrize(("name", "options"), [("llamacpp", {}), ("torch", {"decode": "static"})])
def test_a_path_that_cannot_force_it_refuses(tiny_model, name, options):
    setup = make_setup(tiny_model("t5", forced_bos_id=LANGUAGE), options=options)
    assert "forced_bos_token_id" in get_unsupported_reason(load_engine_class(name), setup)
