"""The launchers' declarations, and vLLM's launcher with the stub in place of vLLM."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from gensweep.core.errors import UserError
from gensweep.engines import load_engine_class
from gensweep.engines.base import Decoding, Setup
from gensweep.servers import LAUNCHERS
from gensweep.servers.model_directory import get_model_directory
from gensweep.specs.servers import LaunchedServer
from server_fixtures import MODEL, STUB, create_server, make_requests, read_stub_stats

LIST_IMPORTS = """
import sys
from gensweep.servers import LAUNCHERS
print(sorted({"torch", "transformers", "tokenizers", "aiohttp", "numpy"} & sys.modules.keys()))
"""
MOCK_VLLM = f"""
import runpy, sys
sys.argv[1:] = ["--model", sys.argv[sys.argv.index("--served-model-name") + 1], *sys.argv[-2:]]
runpy.run_path({str(STUB)!r}, run_name="__main__")
"""


def test_importing_the_launchers_imports_no_heavy_library():
    assert subprocess.check_output([sys.executable, "-c", LIST_IMPORTS], text=True) == "[]\n"


@pytest.mark.parametrize("name", LAUNCHERS)
def test_each_precision_is_one_of_the_export_engines(name):
    launcher = LAUNCHERS[name]
    engine = load_engine_class(launcher.export_engine)
    assert set(launcher.precisions.values()) <= set(engine.precisions)
    assert not launcher.precisions or launcher.default_precision in launcher.precisions
    assert launcher.refuses(Setup(MODEL, "fp32"), Decoding(4), has_messages=False) is None


@pytest.mark.parametrize(
    ("name", "options", "decoding", "reason"),
    [
        ("vllm", {}, {"num_beams": 2}, "beam search"),
        ("ollama", {}, {"force_length": True}, "cannot force"),
        ("ollama", {"variables": "OLLAMA_DEBUG"}, {}, "NAME=VALUE"),
        ("llama-server", {"paralel": 2}, {}, "Did you mean 'parallel'"),
        ("llama-server", {"parallel": True}, {}, "a positive integer"),
        ("llama-server", {"flash_attention": "on"}, {}, "true or false"),
        ("llama-server", {"args": "--alias 'a"}, {}, "quotes"),
        ("transformers-serve", {"continuous_batching": True}, {"force_length": True}, "ignores"),
    ],
)
def test_a_refusal_names_its_reason(name, options, decoding, reason):
    setup = Setup(MODEL, "fp32", options=options)
    assert reason in LAUNCHERS[name].refuses(setup, Decoding(4, **decoding), has_messages=True)


@pytest.mark.parametrize("name", ["llama-server", "ollama", "transformers-serve", "vllm"])
def test_a_missing_server_says_how_to_install_it(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"`.*(pip|brew) install"):
        LAUNCHERS[name].find_program(str(tmp_path / "python"))


@pytest.mark.slow
def test_vllm_gets_token_ids_and_none_of_the_models_settings(tmp_path, monkeypatch):
    site, source = tmp_path / "site", tmp_path / "source"
    for file, content in {
        site / "vllm/entrypoints/cli/main.py": MOCK_VLLM,
        site / "vllm-0.36.0.dist-info/METADATA": "Name: vllm\nVersion: 0.36.0\n",
        source / "generation_config.json": '{"top_k": 3}',
        source / "tokenizer.json": "{}",
        source / "model.safetensors": "fp32",
        tmp_path / "artifact/model-1.safetensors": "bf16",
    }.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content)
    monkeypatch.setenv("PYTHONPATH", str(site))
    program, version = LAUNCHERS["vllm"].find_program(None)
    launched = LaunchedServer("vllm", program, version, "bf16", {"parallel": 8, "args": "--seed 1"})
    [request] = make_requests(1, force_length=True)
    with create_server(launched, tmp_path, source, Setup(MODEL, "bf16")) as server:
        server.start()
        directory = get_model_directory(server._launcher.launch)
        names = ["generation_config.json", "model-1.safetensors", "tokenizer.json"]
        assert sorted(file.name for file in directory.iterdir()) == names
        assert "top_k" not in json.loads((directory / names[0]).read_text())
        bodies = []
        for _ in range(2):
            [reply] = server.run_load([replace(request, disable_cache=True)], 30).replies
            bodies.append(read_stub_stats(f"http://127.0.0.1:{server.command[-1]}")["last_body"])
    assert (reply.error, len(reply.token_ids), server.versions) == (None, 4, {"vllm": "0.36.0"})
    assert (bodies[0]["prompt"], bodies[0]["min_tokens"]) == (request.tokens, 4)
    assert bodies[0]["cache_salt"] != bodies[1]["cache_salt"]
    for flag in ("--dtype bfloat16", "--max-model-len 128", "--max-num-seqs 8", "--seed 1"):
        assert flag in " ".join(server.command)
