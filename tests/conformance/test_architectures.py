"""Every engine against transformers, on a tiny model of each architecture in the support matrix."""

import functools

import numpy as np
import pytest

import tiny_models
from conformance_exports import MATRIX, export_model, make_setup
from conformance_models import Reference, make_prompts
from conformance_process import ignore_mark, load_engine
from gensweep.core.errors import Unsupported
from gensweep.engines import BUILT_IN, get_unsupported_reason, load_engine_class
from gensweep.engines.base import Decoding
from gensweep.engines.converted import read_length_limit

pytestmark = pytest.mark.slow

ARCHITECTURES = MATRIX["architectures"]
CONTEXT = 512
SHORT, LONG = make_prompts([20, 300])  # within and past every window and original context
DECODING = Decoding(10, force_length=True)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    import torch

    from gensweep.engines.pretrained import load_pretrained

    torch.set_num_threads(1)

    @functools.cache
    def build_reference(architecture):
        config = {"max_position_embeddings": CONTEXT} | ARCHITECTURES[architecture]["config"]
        directory = tiny_models.build_model(tmp_path_factory.mktemp("source"), **config)
        info = make_setup(directory).model
        return Reference(directory, info, load_pretrained(directory, info, "float32", "eager"))

    return build_reference


def assert_equal_to_reference(engine, reference, prompt):
    (expected,) = reference.generate([prompt], DECODING)
    assert engine.generate([prompt], DECODING, ignore_mark) == [expected]
    first = int(reference.info.first_token_id is not None)
    tokens = make_prompts([8], seed=1)[0]
    logits = np.array([row.copy() for row in engine.forced_logits(prompt, tokens)])
    exact = reference.compute_logits(prompt, tokens[:-1])[first:]
    # llama.cpp reads GELU from a 16-bit table, and OpenVINO omits Gemma 2's soft cap.
    assert np.linalg.norm(logits[first:] - exact) < 1e-2 * np.linalg.norm(exact)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", BUILT_IN)
def test_an_engine_equals_transformers_or_refuses(references, tmp_path, caplog, name, architecture):
    reference, support = references(architecture), ARCHITECTURES[architecture]
    # transformers' default attention omits Gemma 2's soft cap.
    setup = make_setup(
        reference.directory, options={"attention": "eager"} if name == "torch" else {}
    )
    # `gensweep init` and the planner rely on this refusal, which precedes any export.
    reason = get_unsupported_reason(load_engine_class(name), setup)
    assert bool(reason) == (name in support.get("unsupported", ())), reason
    if reason:
        return
    export_model(name, reference.directory, tmp_path, setup)
    assert "probe model failed" not in caplog.text
    assert bool(read_length_limit(tmp_path)) == (name in support.get("limited", ()))
    engine = load_engine(name, tmp_path if any(tmp_path.iterdir()) else reference.directory, setup)
    if read_length_limit(tmp_path):
        with pytest.raises(Unsupported, match=r"differs from transformers past .* 300 \+ 10"):
            engine.generate([LONG], DECODING, ignore_mark)
        with pytest.raises(Unsupported, match="differs from transformers past"):
            next(engine.forced_logits(LONG, SHORT))
    else:
        assert_equal_to_reference(engine, reference, LONG)
    assert_equal_to_reference(engine, reference, SHORT)
    # Within the original context: LongRoPE chooses its frequencies for a whole batch.
    prompts = [SHORT[:7], SHORT if read_length_limit(tmp_path) else LONG[:100]]
    if name in support.get("unbatched", ()):
        with pytest.raises(Unsupported, match="one prompt at a time"):
            engine.generate(prompts, DECODING, ignore_mark)
    elif not get_unsupported_reason(type(engine), setup, DECODING, len(prompts)):
        rows = engine.generate(prompts, DECODING, ignore_mark)
        assert rows == reference.generate(prompts, DECODING)
