"""Hub models, against a Hub that the tests serve on loopback."""

import os
import shutil

import pytest

from mock_hub import TOKEN, MockHub
from toy_sweeps import ToyProject

pytestmark = pytest.mark.slow

UNNEEDED = ("README.md", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", "code.py")
DOWNLOAD = ("--until", "download_model")


@pytest.fixture
def files(tiny_model):
    return {file.name: file.read_bytes() for file in tiny_model().iterdir()}


@pytest.fixture
def hub():
    with MockHub() as server:
        yield server
        server.shutdown()


@pytest.fixture
def project(tmp_path, tiny_model, hub):
    project = ToyProject(tmp_path / "project", tiny_model())
    project.environment = {
        name: value
        for name, value in project.environment.items()
        if not name.upper().startswith(("HF_", "HUGGING")) and "PROXY" not in name.upper()
    } | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
    project.write(models={"m": "org/tiny"})
    return project


def resolve_link(project, name):
    return [file.read_bytes() for file in project.cache.glob(f"download_model/*/model/{name}")]


def test_a_gated_model_is_fetched_once_with_the_users_token_and_stays_pinned(project, hub, files):
    commit = hub.push("org/tiny", files | dict.fromkeys(UNNEEDED, b"unneeded"))
    hub.gated.add("org/tiny")
    project.environment["HF_TOKEN"] = TOKEN
    stderr = project.run().stderr
    assert sorted(hub.downloads) == sorted(files)
    assert project.read_document()["models"]["m"]["revision"] == commit
    (weights,) = project.cache.glob("download_model/*/model/model.safetensors")
    assert weights.resolve().is_relative_to(project.environment["HF_HOME"])
    written = [file.read_bytes() for file in project.directory.rglob("*") if file.is_file()]
    assert TOKEN not in stderr and TOKEN.encode() not in b"".join(written)

    newer = hub.push("org/tiny", files | {"generation_config.json": b'{"eos_token_id": 2}'})
    hub.requests.clear()
    hub.downloads.clear()
    assert project.run().jobs == set() and hub.requests == []

    assert project.run("--refresh").exported == ["a"]
    assert project.read_document()["models"]["m"]["revision"] == newer
    assert hub.downloads == ["generation_config.json"]

    hub.requests.clear()
    project.write(models={"m": {"source": "org/tiny", "revision": commit}})
    assert project.run("--until", "measure_speed").built == set() and hub.requests == []


def test_the_hub_cache_alone_serves_without_the_hub(project, hub, files):
    commit = hub.push("org/tiny", files)
    project.run(*DOWNLOAD)
    for offline in ("0", "1"):
        shutil.rmtree(project.directory / "results")
        hub.is_down, project.environment["HF_HUB_OFFLINE"] = True, offline
        hub.requests.clear()
        assert commit[:8] in project.run(*DOWNLOAD).stderr
        assert resolve_link(project, "model.safetensors") == [files["model.safetensors"]]
        assert bool(hub.requests) == (offline == "0")


def test_random_weights_need_no_weights_file(project, hub, files):
    hub.push("org/tiny", files)
    project.write(models={"m": {"source": "org/tiny", "weights": "random"}})
    project.run(*DOWNLOAD)
    assert set(hub.downloads) == files.keys() - {"model.safetensors"}


def test_a_broken_download_says_what_to_do_and_damaged_copies_are_fetched_again(
    project, hub, files
):
    hub.push("org/tiny", files)
    hub.cut_short.add("model.safetensors")
    ran = project.run(*DOWNLOAD, status=1)
    assert "run again" in ran.stderr.lower() and not ran.built

    hub.cut_short.clear()
    project.run(*DOWNLOAD)
    names = ["chat_template.jinja", "model.safetensors"]
    for name in names:
        os.truncate(next(project.cache.glob(f"download_model/*/model/{name}")), 20)
    hub.downloads.clear()
    project.run(*DOWNLOAD)
    assert hub.downloads == names
    assert [resolve_link(project, name) for name in names] == [[files[name]] for name in names]


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("org/tyni", "Check the spelling"),
        ({"source": "org/tiny", "revision": "v9"}, "no revision 'v9'"),
        ("org/gated", "is gated. Accept its terms"),
        ("org/pickled", "allow_pickle: true"),
        ("org/unreachable", "could not reach the Hub"),
    ],
)
def test_refusals_come_before_any_job_or_retry(project, hub, files, model, advice):
    hub.push("org/tiny", files)
    hub.push("org/gated", files)
    hub.push("org/pickled", {"config.json": files["config.json"], "pytorch_model.bin": b"x"})
    hub.gated.add("org/gated")
    hub.is_down = model == "org/unreachable"
    project.write(models={"m": model})
    ran = project.run(status=2)
    assert advice in ran.stderr and not ran.jobs
    assert len(hub.requests) <= 5 and set(hub.downloads) <= {"config.json"}


def test_a_model_that_only_an_endpoint_serves_needs_no_weights(project, hub, files):
    hub.push("org/tiny", files)
    variants = {"live": {"engine": "server", "url": "http://127.0.0.1:9/v1"}}
    project.write(models={"m": "org/tiny"}, variants=variants)
    project.run("--until", "encode_prompts")
    assert set(hub.downloads) == set(files) - {"model.safetensors"}
