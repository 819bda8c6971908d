"""A faulty config stops the run, and says where, what and how to fix it."""

import subprocess
import sys
from pathlib import Path

import pytest

from gensweep.config.load import MAX_BYTES, load_config
from gensweep.core.errors import UserError
from sweeps import Project

GOOD = """\
models:
  smol: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  chat: {path: prompts.jsonl, sample: 2}
variants:
  base:
    engine: torch
    precision: fp32
workloads:
  short:
    dataset: chat
    max_new_tokens: 8
"""
MODEL, VARIANT, WORKLOAD = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "precision: fp32",
    "max_new_tokens: 8",
)
GRID = ("dataset: chat\n    max_new_tokens: 8", "prompt_tokens: 8\n    new_tokens: 8\n    ")

# What is replaced, by what, the line, and all that the message must hold.
FAULTS = [
    ("workloads:", "workload:", 9, "unknown key 'workload'. Did you mean 'workloads'?"),
    (VARIANT, "precison: int8", 8, "variants.base.precison = 'int8'", "Did you mean 'precision'?"),
    ("sample: 2", "samples: 2", 4, "datasets.chat.samples = '2'", "Did you mean 'sample'?"),
    (VARIANT, "options: {atention: eager}", 8, "options.atention", "Did you mean 'attention'?"),
    (WORKLOAD, "constraints: {ttft: 3}", 12, "constraints.ttft = '3'", "Did you mean 'ttft_ms'?"),
    (VARIANT, "engine: onnxruntime", 8, "'engine' is also set on line 7"),
    ("workloads:", "models:", 9, "'models' is also set on line 1"),
    (WORKLOAD, "logprobs: true\n    num_beams: 2", 12, "logprobs", "cannot go with `num_beams`"),
    (WORKLOAD, "refresh_every: 8\n    concurrency: 2", 12, "refresh_every", "on engines"),
    (WORKLOAD, "constraints: {refresh_s: 3}", 12, "refresh_s", "needs `refresh_every`"),
    (WORKLOAD, "constraints: {logprob_error_max: 1}", 12, "needs `logprobs: true`"),
    ("    engine: torch\n", "", 6, "variants.base.engine: is missing"),
    (WORKLOAD, "max_new_tokens: many", 12, "short.max_new_tokens = 'many'", "valid integer"),
    (WORKLOAD, "max_new_tokens: 1.5", 12, "= '1.5'", "valid integer"),
    (WORKLOAD, "batch_size: true", 12, "batch_size = 'true'", "valid integer"),
    (WORKLOAD, "batch_size: 1, 4", 12, "= '1, 4'", "a list in brackets"),
    (WORKLOAD, "temperature: 0,8", 12, "= '0,8'", "Write numbers as 1024 or 0.8"),
    (WORKLOAD, "temperature: nan", 12, "= 'nan'", "finite"),
    (WORKLOAD, "batch_size:\n      - 1\n      - x", 14, "batch_size = 'x'"),
    (WORKLOAD, "batch_size: []", 12, "batch_size = []", "has no value"),
    (WORKLOAD, "batch_size: [2, 2]", 12, "batch_size", "lists 2 twice"),
    (VARIANT, "precision:", 8, "variants.base.precision: has no value"),
    (VARIANT, "compile: maybe", 8, "compile = 'maybe': should be true or false"),
    ("{path: prompts.jsonl, sample: 2}", "prompts.jsonl", 4, "chat = 'prompts.jsonl'", "mapping"),
    ("{path: prompts.jsonl, sample: 2}", "{prompts: [Q: why]}", 4, "in quotes"),
    ("prompts.jsonl", "promts.jsonl", 4, "chat.path = 'promts.jsonl'", "mean 'prompts.jsonl'?"),
    ("prompts.jsonl", "prompts.json", 4, "does not exist", "Did you mean 'prompts.jsonl'?"),
    ("workloads:", "quality: {max_positions: 64}\nworkloads:", 9, "max_positions well above 72"),
    (MODEL, "./nowhere", 2, "models.smol.source = './nowhere'", "does not exist"),
    (MODEL, "prompts.jsonl", 2, "is a file. Name the model's directory"),
    ("engine: torch", "engine: mine.py:Mien", 7, "= 'mine.py:Mien'", "Did you mean 'Mine'?"),
    ("engine: torch", "engine: nine.py:Mine", 7, "does not exist", "Did you mean 'mine.py'?"),
    (VARIANT, "python: venv/bin/python", 8, "python = 'venv/bin/python'", "is not a program"),
    ("dataset: chat", "dataset: caht", 11, "short.dataset = 'caht'", "Did you mean 'chat'?"),
    (VARIANT, "models: [small]", 8, "variants.base.models = ['small']", "Did you mean 'smol'?"),
    (WORKLOAD, "models: smoll", 12, "workloads.short.models = 'smoll'", "Did you mean 'smol'?"),
    (VARIANT, "speculate: {draft: smoll}", 8, "speculate.draft = 'smoll'", "Did you mean 'smol'?"),
    (VARIANT, "speculate: n-gram", 8, "speculate = 'n-gram'", "Did you mean 'ngram'?"),
    ("engine: torch", "engine: onxruntime", 7, "= 'onxruntime'", "Did you mean 'onnxruntime'?"),
    (VARIANT, "precision: int9", 8, "precision = 'int9'", "Did you mean 'int8'?"),
    (VARIANT, "precision: fp32, int8", 8, "A list goes in brackets"),
    (VARIANT, "device: gpu", 8, "device = 'gpu'", "'cuda'"),
    (WORKLOAD, "objective: thruput", 12, "= 'thruput'", "Did you mean 'throughput'?"),
    (WORKLOAD, "max_new_tokens: 0", 12, "max_new_tokens = '0'", "greater than 0"),
    (WORKLOAD, "batch_size: [1, -4]", 12, "batch_size = '-4'", "greater than 0"),
    (VARIANT, "threads: 0", 8, "threads = '0'", "greater than 0"),
    ("sample: 2", "sample: -1", 4, "sample = '-1'", "greater than 0"),
    (WORKLOAD, "batch_size: 5000", 12, "less than or equal to 4096"),
    ("models:", "quality: {min_top1: 95}\nmodels:", 1, "quality.min_top1 = '95'", "less than"),
    ("models:", "name: ../up\nmodels:", 1, "name = '../up'", "names a directory in results/"),
    (WORKLOAD, f"{WORKLOAD}\n    new_tokens: 4", 12, "max_new_tokens = '8'", "`new_tokens`"),
    (WORKLOAD, "top_k: 40", 12, "top_k = '40'", "add `temperature`"),
    (WORKLOAD, "samples_per_prompt: 4", 12, "samples_per_prompt = '4'", "add `temperature`"),
    (WORKLOAD, "temperature: 1\n    num_beams: 4", 13, "num_beams = '4'", "`temperature`"),
    (GRID[0], GRID[1] + "chat_template: true", 13, "chat_template = 'true'", "`prompt_tokens`"),
    ("dataset: chat", "prompt_tokens: 8", 11, "prompt_tokens = '8'", "add `new_tokens`"),
    ("    dataset: chat\n", "", 10, "workloads.short: needs prompts"),
    (MODEL, "{source: a/b, overrides: {n_layer: 2}}", 2, "add `weights: random`"),
    (MODEL, "{source: a/b, adapter: a/c, weights: random}", 2, "adapter needs trained weights"),
    (VARIANT, "speculate: {assisted: true}", 8, "add `draft:`"),
    (VARIANT, "speculate: {draft: self, options: {smooth: true}}", 8, "the draft's `engine`"),
    (VARIANT, "precision: [fp32, int8]\n    artifact: mine.py", 9, "one engine and precision"),
    ("models:", "measure: {min_seconds: 99}\nmodels:", 1, "min_seconds = '99'", "max_seconds (60)"),
    ("engine: torch", "engine: server", 7, "exactly one of `command` and `url`"),
    (VARIANT, "url: http://localhost:8000", 8, "applies only to `engine: server`"),
    (VARIANT, "url: http://me:secret@localhost", 8, "base.url: holds credentials"),
    (VARIANT, "api_key_env: sk-secret", 8, "base.api_key_env: should name an environment"),
    (VARIANT, "api_key: sk-secret", 8, "base.api_key: unknown key"),
    (VARIANT, "command: srv {port} --hf-token secret", 8, "base.command: gives --hf-token a"),
    (VARIANT, "command: env MY_API_KEY=secret srv {port}", 8, "base.command: gives MY_API_KEY a"),
    (VARIANT, "command: my_server --port 80", 8, "needs {port}"),
    (WORKLOAD, "concurrency: search", 12, "needs a latency limit"),
    (WORKLOAD, "concurrency: 0", 12, "concurrency = '0'", "greater than 0"),
    (WORKLOAD, "concurrency: 4\n    request_rate: 2", 13, "cannot go with `concurrency`"),
    (WORKLOAD, "concurrency: 4\n    batch_size: 2", 13, "the server's choice"),
    (WORKLOAD, "constraints: {ttft_p99_ms: 9}", 12, "needs `concurrency` or `request_rate`"),
    ("    engine", "\tengine", 7, "Indent with spaces"),
    ("sample: 2}", "sample: 2", 5, "from line 4 on"),
    ("engine: torch", "engine:\N{NO-BREAK SPACE}torch", 8, "no-break spaces"),
    ("prompts.jsonl", '"data\\prompts.jsonl"', 4, "single quotes"),
]


@pytest.fixture
def write(tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    (tmp_path / "mine.py").write_text("class Mine: ...\n")

    def write(text):
        (tmp_path / "sweep.yaml").write_text(text, encoding="utf-8")
        return tmp_path / "sweep.yaml"

    return write


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[1][:40])
def test_the_message_has_the_line_the_key_the_value_and_the_fix(write, fault):
    old, new, line, *parts = fault
    file = write(GOOD.replace(old, new, 1))
    with pytest.raises(UserError) as caught:
        load_config(file)
    message = str(caught.value)
    assert message.startswith(f"{file}, line {line}: ")
    assert "\n" not in message
    for part in parts:
        assert part in message


def test_faults_in_several_places_are_reported_together(write):
    with pytest.raises(UserError, match=r"(?s)line 7: .*\n.*line 12: "):
        load_config(write(GOOD.replace("torch", "torhc").replace(": 8", ": 0")))


def make_alias_bomb():
    levels = [f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]" for n in range(1, 10)]
    return "\n".join(["k0: &k0 x", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs `models`, `variants` and `workloads`"),
        ("- a list", "needs `models`, `variants` and `workloads`"),
        ("#" * (MAX_BYTES + 1), "is over 5,000,000 bytes"),
        (make_alias_bomb(), "over 200,000 values"),
        ("a: [" + "1," * 2_400_000 + "]", "over 200,000 values"),
        (f"a: &a {'x' * 60_000}\nb: [{'*a,' * 100}]", "once its aliases are expanded"),
        (f"a: &a {{? {'x' * 60_000} : 1}}\nb: [{'*a,' * 100}]", "once its aliases are expanded"),
        ("a: &a [*a]", "nests too deeply"),
        ("a: " + "[" * 600 + "]" * 600, "nests too deeply"),
    ],
    ids=range(9),
)
def test_a_file_that_is_no_config_or_too_large_is_refused(write, text, message):
    with pytest.raises(UserError, match=message):
        load_config(write(text))


def test_a_missing_or_latin_1_file_is_named(tmp_path):
    file = tmp_path / "sweep.yaml"
    with pytest.raises(UserError, match=r"sweep\.yaml: No such file.*gensweep init"):
        load_config(file)
    file.write_bytes("name: café\n".encode("latin-1"))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_config(file)


def test_checking_a_config_imports_no_engine_and_no_hub_client(write):
    script = (
        "import sys, pathlib; from gensweep.config.load import load_config;"
        "load_config(pathlib.Path(sys.argv[1])); print(*sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, write(GOOD)], capture_output=True, text=True
    )
    modules = set(done.stdout.split())
    assert "gensweep.config.sweep" in modules
    assert not modules & {"torch", "transformers", "huggingface_hub", "onnxruntime", "pandas"}


def run_and_get_error(directory):
    """Offline and with no Hub cache, so asking for the model would give another error."""
    project = Project(directory)
    project.environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(directory / "hub")}
    done = project.run(status=2)
    assert not (project.cache / "pins").exists()
    assert not (project.cache / "download_model").exists()
    return done.stderr


@pytest.mark.slow
def test_the_command_stops_at_a_faulty_key(write):
    stderr = run_and_get_error(write(GOOD.replace("fp32", "int9")).parent)
    assert "error: sweep.yaml, line 8: variants.base.precision = 'int9'" in stderr


@pytest.mark.slow
def test_the_command_refuses_too_many_cells_without_making_them(write):
    axis = list(range(1, 1001))
    huge = f"max_new_tokens: {axis}\n    batch_size: {axis}\n    max_input_tokens: {axis}"
    stderr = run_and_get_error(write(GOOD.replace(WORKLOAD, huge)).parent)
    assert "1,000,000,000 cells" in stderr
    assert "20,000" in stderr


@pytest.mark.slow
def test_an_engine_that_is_not_installed_comes_with_its_install_command(write, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    stderr = run_and_get_error(write(GOOD.replace(VARIANT, "python: bare/bin/python")).parent)
    assert "the torch engine is not installed" in stderr
    assert f"{Path(tmp_path, 'bare/bin/python')} -m pip install torch`" in stderr
