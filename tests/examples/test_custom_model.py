"""examples/custom_model.yaml and threads.yaml on a tiny Llama."""

import subprocess
import sys
import sysconfig

import pytest

from job_examples import Example, find_cell, generate_completions, list_texts, load

pytestmark = pytest.mark.slow

# It answers with a number that only its own interpreter has.
VERSIONED = """
import only_here

class Versioned:
    def load(self, path, setup):
        pass

    def generate(self, prompts, decoding, mark):
        return [[only_here.TOKEN] * decoding.max_new_tokens for _ in prompts]
"""


def create_token_environment(directory, token):
    """A virtual environment with numpy, one module of its own, and no gensweep."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (packages,) = directory.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "only_here.py").write_text(f"TOKEN = {token}")
    return f"{directory.name}/bin/python"


@pytest.fixture(scope="module")
def cells(tmp_path_factory, tiny_model):
    example = Example(tmp_path_factory.mktemp("custom_model"), "custom_model")
    config = example.config
    config["models"]["llama"] = tiny_model()
    config["workloads"]["batch"]["max_new_tokens"] = 8
    (example.directory / "versioned.py").write_text(VERSIONED)
    other = create_token_environment(example.directory / "other", 70)
    config["variants"] = {  # transformers' part is played by the test itself
        "mine": config["variants"]["mine"],
        "other": {"engine": "versioned.py:Versioned", "python": other},
    }
    return example.run_and_load(quality={"max_positions": 128})


def test_the_hand_written_llama_is_timed_and_checked(cells, tiny_model):
    cell = find_cell(cells, variant="mine")
    prompts = ["Once upon a time", "The three primary colours of light are"]
    assert list_texts(cell) == generate_completions(*load(tiny_model()), prompts, max_new_tokens=8)
    assert cell["engine"] == "my_engine.py:MyEngine"
    assert (cell["top1_agreement"], cell["identical_outputs"]) == (1, 1)
    assert (cell["divergence_gap"], cell["recommended"]) == (0, True)
    assert 0 < cell["ttft_ms"] < cell["latency_ms"]


def test_python_runs_the_engine_in_that_interpreter(cells, tiny_model):
    assert (
        list_texts(find_cell(cells, variant="other"))
        == [load(tiny_model())[1].decode([70] * 8)] * 2
    )


def test_a_fast_but_wrong_implementation_is_not_recommended(cells):
    cell = find_cell(cells, variant="other")
    assert (cell["identical_outputs"], cell["quality_gate"]) == (0, "fail")
    assert (cell["recommended"], cell["ttft_ms"]) == (False, None)


def test_a_threads_axis_shares_one_export(tmp_path, tiny_model):
    example = Example(tmp_path, "threads")
    workloads = {"grid": {"prompt_tokens": 32, "new_tokens": 4}}
    one, two = example.run_and_load(models={"smol": tiny_model()}, workloads=workloads)
    assert [(cell["threads"], cell["baseline"]) for cell in (one, two)] == [(1, True), (2, False)]
    assert one["artifact"] == two["artifact"]
    assert list_texts(one) == list_texts(two)
