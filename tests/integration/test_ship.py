"""Shipped directories, run in environments of their own after their sweep's files are deleted."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from engine_environments import get_site_packages
from gensweep.runtime.builder import LLAMA_CPP
from gensweep.runtime.http_target import HttpTarget
from gensweep.runtime.uv import run_uv
from gensweep.servers.messages import HttpError
from locations import ROOT
from model_preparation import load_model, update_json
from requirements import require_program
from server_fixtures import build_servable_model
from sweeps import Project

pytestmark = pytest.mark.slow

TOPICS = ["zebra crossings", "quokka habitats and what they eat there " * 12, "jukebox repair"]
RECORDS = [{"Topic": topic} for topic in TOPICS]
MEASURE = {"warmup": 0, "repeats": 1, "max_other_load": 1000}
STOP = ["e", "ar"]
WORKLOAD = {"dataset": "own", "max_new_tokens": 12, "max_input_tokens": 64}
ON_BASE = {"models": ["base"]}
VARIANTS = {
    "torch": {"engine": "torch", **ON_BASE},
    "adapter": {"engine": "torch", "precision": "int8_dynamic", "models": ["tuned"]},
    "ctranslate2": {"engine": "ctranslate2", "precision": "int8", **ON_BASE},
    "onnxruntime": {"engine": "onnxruntime", "precision": "int8", **ON_BASE},
    "openvino": {"engine": "openvino", "precision": "int8", **ON_BASE},
    "llamacpp": {"engine": "llamacpp", "precision": "q8_0", **ON_BASE},
    "speculation": {
        "engine": "torch",
        "speculate": {"draft": "self", "engine": "onnxruntime", "precision": "int8"},
        **ON_BASE,
    },
    "plugin": {"engine": "my_engine.py:MyEngine", **ON_BASE},
    "llama-server": {"engine": "llama-server", "precision": "q8_0", **ON_BASE},
}
# The workload in which each variant is shipped.
WORKLOADS = dict.fromkeys(VARIANTS, "stop") | {"ctranslate2": "sampled", "adapter": "batch"}
WITH_TORCH = ("torch", "adapter", "speculation", "plugin")
GENERATE = """
import json, sys
from importlib.util import find_spec
sys.path.insert(0, sys.argv[1])
from run import generate
assert find_spec("gensweep") is None
records = json.loads(sys.argv[2])
print(json.dumps(generate(records, seed=0)))
"""


def save_adapter(source, directory):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(load_model(source), config).save_pretrained(directory)


def link_llama_cpp(directory):
    """Compiling it takes minutes, so the sweep's build of the pinned release stands in."""
    version = re.search(rf"{LLAMA_CPP}==(.+)", (directory / "requirements.txt").read_text())[1]
    [source] = get_site_packages("llamacpp")
    [target] = directory.glob(".venv/lib/*/site-packages")
    for name in "llama_cpp", f"llama_cpp_python-{version}.dist-info":
        (target / name).symlink_to(Path(source, name).resolve(strict=True))


class Shipments:
    """One sweep, with a directory shipped from each variant."""

    def __init__(self, directory):
        self.directory, self.environments = directory, {}
        project = self.project = Project(directory / "project")
        build_servable_model(project.directory / "model")
        save_adapter(project.directory / "model", project.directory / "adapter")
        (project.directory / "model" / "train.jsonl").write_text(json.dumps(RECORDS))
        (project.directory / "own.json").write_text(json.dumps(RECORDS))
        shutil.copy(ROOT / "examples" / "my_engine.py", project.directory)
        dataset = {"path": "own.json", "template": "Tell of {topic}.", "system": "Be brief."}
        project.write(
            models={"base": "./model", "tuned": {"source": "./model", "adapter": "./adapter"}},
            datasets={"own": dataset},
            variants=VARIANTS,
            workloads={
                "stop": WORKLOAD | {"stop": STOP},
                "batch": WORKLOAD | {"batch_size": 3, "models": ["tuned"]},
                "sampled": WORKLOAD | {"batch_size": 3, "temperature": 1, "top_k": 20},
            },
            measure=MEASURE,
        )
        project.run()
        self.document = project.read_document()
        for variant in VARIANTS:
            self.ship(variant, *["--include-prompts"] * (variant == "openvino"))
        self.errors = self._collect_errors()
        shutil.rmtree(project.directory)

    def find_cell(self, variant):
        pairs = zip(self.document["cells"], self.document["details"], strict=True)
        key = variant, WORKLOADS[variant]
        return next(pair for pair in pairs if (pair[0]["variant"], pair[0]["workload"]) == key)

    def ship(self, variant, *options, name=None, status=0):
        cell_id, output = self.find_cell(variant)[0]["cell_id"], self.directory / (name or variant)
        arguments = "results/sweep", "--cell", cell_id, "-o", output, *options
        return self.project.run_command("ship", *arguments, status=status).stderr

    def _collect_errors(self):
        """These need the sweep's files, and damage them."""
        directory, errors = self.project.directory, {}
        errors["not empty"] = self.ship("torch", status=2)
        with (directory / "my_engine.py").open("a") as file:
            file.write("# edited\n")
        errors["edited"] = self.ship("plugin", name="refused", status=2)
        for file in self.project.cache.glob("export_artifact/*onnxruntime*/artifact/genai*.json"):
            file.unlink()
        errors["damaged"] = self.ship("onnxruntime", name="refused", status=2)
        shutil.rmtree(self.project.cache / "export_artifact")
        errors["cleaned"] = self.ship("openvino", name="refused", status=2)
        shutil.rmtree(directory / "results" / ".jobs")
        errors["copied"] = self.ship("torch", name="refused", status=2)
        return errors

    def get_python(self, variant):
        """The interpreter that the README's commands create. Equal requirements share one."""
        directory = self.directory / variant
        commands = re.findall(r"(?m)^uv (.*)", (directory / "README.md").read_text())
        key = (directory / "requirements.txt").read_text(), *commands
        if key not in self.environments:
            (directory / "excludes.txt").write_text(LLAMA_CPP)
            for command in commands:
                run_uv(shlex.split(command), directory, variables={"UV_EXCLUDE": "excludes.txt"})
            if LLAMA_CPP in key[0]:
                link_llama_cpp(directory)
            self.environments[key] = directory / ".venv" / "bin" / "python"
        return self.environments[key]

    def run_python(self, variant, *arguments, status=0, **options):
        hidden = ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")
        done = subprocess.run(
            [self.get_python(variant), *map(str, arguments)],
            env={name: value for name, value in os.environ.items() if name not in hidden},
            cwd=self.directory,
            capture_output=True,
            text=True,
            **options,
        )
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done

    def list_timed_texts(self, variant):
        return [output["text"] for output in self.find_cell(variant)[1]["outputs"]]

    def copy_directory(self, variant, target):
        shutil.copytree(self.directory / variant, target, ignore=shutil.ignore_patterns(".venv"))
        return target


@pytest.fixture(scope="module")
def shipments(tmp_path_factory):
    require_program("llama-server")
    directory = tmp_path_factory.mktemp("ship")
    yield Shipments(directory)
    shutil.rmtree(directory)


def list_files(directory):
    return [f for f in directory.rglob("*") if ".venv" not in f.parts and not f.is_dir()]


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_directory_gives_the_timed_outputs_on_its_own(shipments, variant):
    directory = shipments.directory / variant
    done = shipments.run_python(variant, "-c", GENERATE, directory, json.dumps(RECORDS))
    assert json.loads(done.stdout) == shipments.list_timed_texts(variant)
    assert any(json.loads(done.stdout))
    assert "warning" not in done.stderr
    requirements = (directory / "requirements.txt").read_text()
    assert ("\ntorch==" in requirements) == (variant in WITH_TORCH)


def test_consecutive_seeds_share_no_samples(shipments):
    code = GENERATE.replace(
        "generate(records, seed=0)", "[t for n in (1, 2) for t in generate(records * 6, seed=n)]"
    )
    directory, records = shipments.directory / "ctranslate2", json.dumps(RECORDS[:1])
    texts = json.loads(shipments.run_python("ctranslate2", "-c", code, directory, records).stdout)
    assert len(set(texts)) == 12


@pytest.mark.parametrize("variant", ["ctranslate2", "openvino", "llama-server"])
def test_check_passes_and_reports_the_speed(shipments, variant):
    stdout = shipments.run_python(variant, f"{variant}/run.py", "--check").stdout
    count, source = (3, "in the sweep") if variant == "openvino" else (r"\d+", "when this")
    assert re.search(rf"Outputs: ({count}) of \1 outputs are identical", stdout)
    assert re.search(
        rf"Speed: [\d,.]+ tokens/s here, and [\d,.]+ on the same prompts {source}", stdout
    )


def test_no_prompt_link_or_path_of_the_sweep_is_shipped(shipments):
    for variant in VARIANTS:
        files = list_files(shipments.directory / variant)
        assert not any(file.is_symlink() or file.stat().st_nlink > 1 for file in files)
        contents = {file.name: file.read_bytes() for file in files if file.suffix != ".pyc"}
        with_prompts = {name for name, content in contents.items() if b"quokka" in content}
        expected = {"openvino": {"check.json"}}.get(variant, set())
        assert with_prompts == expected, variant
        for name in contents.keys() & {"settings.json", "check.json", "README.md", "serve.sh"}:
            assert str(shipments.directory).encode() not in contents[name], (variant, name)


def test_the_readme_has_the_measured_figures_and_processor(shipments):
    readme = (shipments.directory / "ctranslate2" / "README.md").read_text()
    cell = shipments.find_cell("ctranslate2")[0]
    rate = float(re.search(r"\| Tokens/s +\| ([\d,.]+)", readme)[1].replace(",", ""))
    assert rate == pytest.approx(cell["tokens_per_s"], rel=0.01)
    assert shipments.document["machines"][0]["processor"] in readme
    assert "temperature=1.0, top_k=20" in readme


def test_the_command_takes_texts_and_json_lines(shipments):
    expected = shipments.list_timed_texts("llamacpp")
    assert (
        shipments.run_python("llamacpp", "llamacpp/run.py", TOPICS[0]).stdout == expected[0] + "\n"
    )
    messages = [{"role": "user", "content": f"Tell of {TOPICS[2]}."}]
    lines = "\r\n".join(map(json.dumps, [TOPICS[0], RECORDS[1], messages]))
    done = shipments.run_python(
        "llamacpp", "llamacpp/run.py", "--jsonl", "-", input=f"\ufeff{lines}\n"
    )
    assert [json.loads(line)["text"] for line in done.stdout.splitlines()] == expected


def test_samples_differ_between_calls_and_bad_input_keeps_the_model(shipments):
    code = """
import sys
sys.path.insert(0, "ctranslate2")
from run import generate
for prompts, options in ([{"subject": "a"}], {}), ([3], {}), (["a"], {"max_new_tokens": 999}):
    try:
        generate(prompts, **options)
    except ValueError as error:
        print(error)
assert generate([]) == []
assert len({*generate(["a"] * 4), *generate(["a"] * 4)}) > 4
"""
    lines = shipments.run_python("ctranslate2", "-c", code).stdout.splitlines()
    assert lines[0] == "prompt 1 lacks the template's field 'topic'."
    assert "must be a text" in lines[1]
    assert "past the model's context of 256" in lines[2]


def test_check_fails_for_other_outputs_and_names_another_processor(shipments, tmp_path):
    directory = shipments.copy_directory("ctranslate2", tmp_path / "moved")
    settings = json.loads((directory / "settings.json").read_text())
    machine = settings["machine"] | {"processor": "Another CPU"}
    update_json(directory / "settings.json", machine=machine)
    recorded = json.loads((directory / "check.json").read_text())
    recorded["expected"][-1][0][0] += 1
    (directory / "check.json").write_text(json.dumps(recorded))
    done = shipments.run_python("ctranslate2", directory / "run.py", "--check", status=1)
    assert "measured on Another CPU, and this machine has" in done.stderr
    assert "Outputs: 8 of 9 outputs" in done.stdout


def test_check_fails_for_another_system_prompt(shipments, tmp_path):
    directory = shipments.copy_directory("onnxruntime", tmp_path / "moved")
    prompts = json.loads((directory / "settings.json").read_text())["prompts"]
    update_json(directory / "settings.json", prompts=prompts | {"system": "Be wordy."})
    done = shipments.run_python("onnxruntime", directory / "run.py", "--check", status=1)
    assert "Prompts: 8 of 8 get other token ids" in done.stdout


@contextmanager
def run_serve_script(directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["sh", directory / "serve.sh", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            target = HttpTarget(f"http://127.0.0.1:{port}")
            while server.poll() is None:
                with suppress(HttpError):
                    target.fetch_json("/health", timeout_s=5)
                    break
                time.sleep(0.1)
            yield f"{target.base_url}/v1"
        finally:
            server.terminate()


def test_the_launch_script_serves_the_model_to_the_client(shipments):
    with run_serve_script(shipments.directory / "llama-server") as url:
        done = shipments.run_python("llama-server", "llama-server/run.py", "--url", url, TOPICS[0])
    assert done.stdout == shipments.list_timed_texts("llama-server")[0] + "\n"


def test_a_sweep_whose_files_have_changed_is_refused_and_leaves_nothing(shipments):
    errors = shipments.errors
    assert "is not empty" in errors["not empty"]
    assert "my_engine.py has changed since it was timed" in errors["edited"]
    assert "is damaged. Run the sweep again" in errors["damaged"]
    assert "the cache no longer has" in errors["cleaned"]
    assert "on the machine that measured it" in errors["copied"]
    assert {path.name for path in shipments.directory.iterdir()} == set(VARIANTS)
