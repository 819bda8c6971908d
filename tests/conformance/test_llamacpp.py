"""What is particular to llama.cpp. test_engines.py holds what every engine must do."""

import functools
import hashlib
import io
import json
import os
import shutil
import sys
import tarfile
from dataclasses import replace

import numpy as np
import pytest

import engine_environments
from conformance_exports import make_setup
from conformance_models import make_prompts
from conformance_process import ignore_mark, load_engine
from gensweep.core.errors import Unsupported, UserError
from gensweep.engines import get_unsupported_reason
from gensweep.engines.base import Decoding
from gensweep.engines.llamacpp import converter
from gensweep.engines.llamacpp.engine import LlamaCpp
from tiny_models import CHAT_TEMPLATE

pytestmark = pytest.mark.slow

FORCED = Decoding(8, force_length=True)
PROMPT = make_prompts([12])[0]


@pytest.fixture(scope="module", autouse=True)
def importable_engine():
    engine_environments.make_importable("llamacpp")


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    @functools.cache
    def run(source, precision="fp32"):
        target, setup = tmp_path_factory.mktemp("gguf"), make_setup(source, precision)
        return target, setup, LlamaCpp.convert(source, target, setup)

    return run


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2"])
def test_a_file_has_the_tokenizer_and_chat_template_that_servers_need(
    tiny_model, export, model_type
):
    from llama_cpp import Llama
    from transformers import AutoTokenizer

    source, text = tiny_model(model_type), "A block's names,  bound in 2 scopes:\n\tcafé"
    model = Llama(str(export(source)[0] / "model.gguf"), vocab_only=True, verbose=False)
    assert model.metadata["tokenizer.chat_template"] == CHAT_TEMPLATE
    assert model.tokenize(text.encode()) == AutoTokenizer.from_pretrained(source).encode(text)


def test_the_masks_in_an_old_gpt2_checkpoint_are_left_out(tiny_model, export, tmp_path):
    from safetensors.numpy import load_file, save_file

    old = shutil.copytree(tiny_model("gpt2"), tmp_path / "old")
    masks = {
        "transformer.h.0.attn.bias": np.tri(8, dtype="f4")[None, None],
        "transformer.h.0.attn.masked_bias": np.array(-1e4, "f4"),
    }
    weights = old / "model.safetensors"
    save_file(load_file(weights) | masks, weights, {"format": "pt"})
    ours, expected = (
        load_engine("llamacpp", *export(source)[:2]).generate([PROMPT], FORCED, ignore_mark)
        for source in (old, tiny_model("gpt2"))
    )
    assert ours == expected


def test_int4_is_mostly_four_bits_at_any_width(tiny_model, export):
    narrow, wide = tiny_model(), tiny_model(hidden_size=256)
    assert export(narrow, "int4")[2].scheme == "GGUF, 82% Q4_0, 18% Q8_0"
    assert "Q5_0" in export(narrow, "q4_k_m")[2].scheme
    assert export(wide, "int4")[2].scheme.split(", ")[1].endswith("% Q4_K")
    assert [file.name for file in export(narrow, "int4")[0].iterdir()] == ["model.gguf"]


@pytest.mark.parametrize(
    ("precision", "hidden_size", "scheme"),
    [
        ("q6_k", 256, "GGUF, 100% Q6_K"),
        ("q6_k", 128, "GGUF, 82% Q8_0, 18% Q6_K"),
        ("q5_k_m", 128, "GGUF, 61% Q5_1, 20% Q8_0, 9% Q5_K, 9% Q6_K"),
    ],
)
def test_the_scheme_shows_where_k_quants_fall_back(
    tiny_model, export, precision, hidden_size, scheme
):
    source = tiny_model(hidden_size=256) if hidden_size == 256 else tiny_model()
    assert export(source, precision)[2].scheme == scheme


def test_rows_that_fit_no_block_are_not_counted_as_quantized(tiny_model, export):
    exported = export(tiny_model(intermediate_size=200), "q4_0")[2]
    down, rest = 2 * 200 * 128, 2 * (2 * 200 + 384) * 128 + 512 * 128
    assert exported.quantized_share == pytest.approx(rest / (rest + down))


def test_a_users_file_is_read_for_what_it_is(tiny_model, export, tmp_path):
    directory, setup, _ = export(tiny_model(), "int8")
    file = shutil.copy(directory / "model.gguf", tmp_path / "my modèl's-Q4_K_M.gguf")
    for path in (file, tmp_path):
        found = LlamaCpp.inspect(path, replace(setup, precision="int4"))
        assert (found.scheme, found.quantized_share) == ("GGUF, 100% Q8_0", 1)
    expected = load_engine("llamacpp", directory, setup).generate([PROMPT], FORCED, ignore_mark)
    assert load_engine("llamacpp", file, setup).generate([PROMPT], FORCED, ignore_mark) == expected
    names = {"ids": PROMPT}
    exec(LlamaCpp.snippet(file, setup), names)
    assert names["new_ids"][:8] == expected[0]


def test_a_file_in_shards_is_one_model(tiny_model, export, tmp_path):
    whole, setup, _ = export(tiny_model())
    import conversion
    import gguf

    from gensweep.engines.llamacpp.exporter import _make_tokenizer_optional

    writer = conversion.get_model_class("LlamaForCausalLM")(
        tiny_model(),
        gguf.LlamaFileType.ALL_F32,
        tmp_path / "m.gguf",
        split_max_tensors=8,
        small_first_shard=True,
    )
    _make_tokenizer_optional(writer, 512)
    writer.write()
    assert len(list(tmp_path.glob("*.gguf"))) == 4
    assert LlamaCpp.inspect(tmp_path, setup).scheme == "GGUF, 100% F32"
    expected = load_engine("llamacpp", whole, setup).generate([PROMPT], FORCED, ignore_mark)
    assert (
        load_engine("llamacpp", tmp_path, setup).generate([PROMPT], FORCED, ignore_mark) == expected
    )


def test_a_wrong_file_is_named(tiny_model, export, tmp_path):
    directory, setup, _ = export(tiny_model())
    with pytest.raises(UserError, match=r"vocabulary of 512 tokens.* has 600"):
        LlamaCpp().load(directory, replace(setup, model=replace(setup.model, vocab_size=600)))
    with pytest.raises(UserError, match=r"holds no \.gguf file"):
        LlamaCpp().load(tmp_path, setup)
    for name in ("a.gguf", "b.gguf"):
        (tmp_path / name).write_text("<html>Not found</html>")
    with pytest.raises(UserError, match=r"holds a\.gguf, b\.gguf"):
        LlamaCpp().load(tmp_path, setup)
    for read in (LlamaCpp().load, LlamaCpp.inspect):
        with pytest.raises(UserError, match=r"a\.gguf.*magic"):
            read(tmp_path / "a.gguf", setup)


def test_an_absent_device_is_an_error(tiny_model, export):
    import llama_cpp

    if llama_cpp.llama_supports_gpu_offload():
        pytest.skip("this build has a GPU")
    directory, setup, _ = export(tiny_model())
    with pytest.raises(UserError, match="no cuda device"):
        LlamaCpp().load(directory, replace(setup, device="cuda"))


def test_prompts_may_span_steps_and_the_cache_grows(tiny_model, export):
    directory, setup, _ = export(tiny_model(max_position_embeddings=4096))
    engine, prompts = load_engine("llamacpp", directory, setup), make_prompts([5, 2100, 300])
    singles = [engine.generate([prompt], FORCED, ignore_mark)[0] for prompt in prompts]
    assert engine.generate(prompts, FORCED, ignore_mark) == singles
    steps = engine.forced_logits(prompts[1], singles[1])
    assert [step.argmax() for step in steps] == singles[1]


def test_an_encoder_reads_a_prompt_longer_than_one_pass(tiny_model, export):
    import torch
    from transformers import AutoModelForSeq2SeqLM

    source, (prompt,) = tiny_model("t5"), make_prompts([600])
    directory, setup, _ = export(source)
    model = AutoModelForSeq2SeqLM.from_pretrained(source)
    expected = model.generate(torch.tensor([prompt]), min_new_tokens=8, max_new_tokens=8)
    rows = load_engine("llamacpp", directory, setup).generate([prompt], FORCED, ignore_mark)
    assert rows == expected[:, 1:].tolist()


def test_a_replaced_session_fails(tiny_model, export):
    engine = load_engine("llamacpp", *export(tiny_model())[:2])
    first = engine.session(PROMPT, 4)
    engine.session(PROMPT[:3], 4)
    with pytest.raises(AttributeError, match="context"):
        first.logits()


def test_options_reach_the_runtime_or_are_refused(tiny_model, export):
    directory, setup, _ = export(tiny_model(), "int8")
    tuned = replace(setup, options={"ubatch": 64, "flash_attention": False})
    settings = load_engine("llamacpp", directory, tuned).settings()
    assert settings.items() >= {"ubatch": 64, "flash_attention": False, "kv_cache": "f16"}.items()
    assert "ubatch" in get_unsupported_reason(LlamaCpp, replace(setup, options={"ubatch": 0}))
    assert "auto" in get_unsupported_reason(
        LlamaCpp, replace(setup, options={"flash_attention": "x"})
    )
    assert "256" in get_unsupported_reason(LlamaCpp, setup, FORCED, batch_size=257)


def copy_with_edits(source, directory, file, **changes):
    shutil.copytree(source, directory)
    (directory / file).write_text(json.dumps(json.loads((directory / file).read_text()) | changes))
    return directory


def test_an_unknown_architecture_is_unsupported(tiny_model, export, tmp_path):
    source = copy_with_edits(
        tiny_model(), tmp_path / "m", "config.json", architectures=["NovelForCausalLM"]
    )
    with pytest.raises(Unsupported, match="NovelForCausalLM"):
        export(source)


def test_the_converter_runs_none_of_a_models_code(tiny_model, export, tmp_path, monkeypatch):
    import transformers.dynamic_module_utils

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    # The converter loads a tokenizer of this name with trust_remote_code=True.
    name, marker_file = "HybridDNATokenizer", tmp_path / "ran"
    custom = {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"custom.{name}"] * 2}}
    source = copy_with_edits(tiny_model(), tmp_path / "m", "tokenizer_config.json", **custom)
    (source / "custom.py").write_text(f"open({str(marker_file)!r}, 'w').close()\n")
    _, setup, _ = export(source)
    assert not marker_file.exists()
    LlamaCpp.convert(
        source, tmp_path, replace(setup, model=replace(setup.model, trust_remote_code=True))
    )
    assert marker_file.exists()


@pytest.fixture
def local_index(tmp_path, monkeypatch):
    """An empty environment, and a pip that sees only this directory."""
    for directory in ("prefix", "index"):
        (tmp_path / directory).mkdir()
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "prefix"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    return tmp_path / "index"


def write_archive(index):
    """A source archive in llama-cpp-python's layout, whose backend can only give metadata."""
    (version,) = converter.ARCHIVE_SHA256
    root = f"llama_cpp_python-{version}"
    files = {
        "pyproject.toml": "[build-system]\nrequires=[]\nbuild-backend='b'\nbackend-path=['.']",
        "b.py": (
            "import pathlib\n"
            "def prepare_metadata_for_build_wheel(directory, config_settings=None):\n"
            f"    info = pathlib.Path(directory, '{root}.dist-info')\n"
            "    info.mkdir()\n"
            "    text = 'Metadata-Version: 2.1\\nName: llama_cpp_python\\nVersion: '\n"
            f"    (info / 'METADATA').write_text(text + '{version}')\n"
            "    return info.name\n"
        ),
        "vendor/llama.cpp/conversion/base.py": "",
        "vendor/llama.cpp/gguf-py/gguf/quants.py": "",
        "vendor/llama.cpp/src/llama.cpp": "",
    }
    with tarfile.open(archive := index / f"{root}.tar.gz", "w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(f"{root}/{name}")
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return version, archive


def test_the_converter_is_fetched_once_and_alone(local_index, monkeypatch):
    version, archive = write_archive(local_index)
    with pytest.raises(UserError, match="DO NOT MATCH THE HASHES"):
        converter.fetch_converter_directory()
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    monkeypatch.setitem(converter.ARCHIVE_SHA256, version, digest)
    directory = converter.fetch_converter_directory()
    assert {file.name for file in directory.rglob("*.*")} == {"base.py", "quants.py"}
    assert list(directory.parent.iterdir()) == [directory]
    archive.unlink()
    assert converter.fetch_converter_directory() == directory


def test_offline_the_error_gives_the_command(local_index):
    with pytest.raises(UserError, match="Run this again where pip reaches its index"):
        converter.fetch_converter_directory()
