"""The variants that a GPU gets, by compute capability, model and installed server."""

from dataclasses import replace

import pytest

from gensweep.config.gpu_candidates import list_gpu_variants
from gensweep.config.variant import Variant
from gensweep.engines.model_info import parse_model_info
from gensweep.servers import vllm
from mock_nvml import patch_nvml

LLAMA = parse_model_info({"model_type": "llama", "vocab_size": 100, "eos_token_id": 2}, {})


@pytest.fixture(autouse=True)
def mock_machine(monkeypatch):
    monkeypatch.setattr(vllm, "read_package_version", lambda *_: None)
    with patch_nvml(("bb", "dd", "aa")):
        yield


@pytest.mark.parametrize(
    ("device", "precisions"),
    [("cuda", ["bf16", "fp8", "int4"]), ("cuda:1", ["bf16", "int4"]), ("cuda:2", ["fp16"])],
    ids=["H100", "A100", "T4"],
)
def test_precisions_follow_the_compute_capability(device, precisions):
    variants = list_gpu_variants(LLAMA, device)
    baseline, *others = variants.values()
    assert list(variants) == ["baseline", *(f"static_{name}" for name in precisions)]
    assert baseline == {"engine": "torch", "precision": precisions[0], "device": device}
    static = baseline | {"compile": True, "options": {"decode": "static"}}
    assert others == [static | {"precision": name} for name in precisions]


def test_an_absent_gpu_has_no_variants():
    assert list_gpu_variants(LLAMA, "cuda:3") == list_gpu_variants(LLAMA, "cpu") == {}


def test_a_model_that_static_decoding_refuses_gets_compiled_generate():
    info = replace(LLAMA, encoder_decoder=True, forced_bos_id=0)
    assert list(list_gpu_variants(info)) == ["baseline", "compiled"]


def test_installed_vllm_is_offered_for_a_causal_model(monkeypatch):
    monkeypatch.setattr(vllm, "read_package_version", lambda *_: "1.0")
    variants = list_gpu_variants(LLAMA)
    assert [Variant.model_validate(one).engine for one in variants.values()][-1] == ["vllm"]
    assert "vllm" not in list_gpu_variants(replace(LLAMA, encoder_decoder=True))
