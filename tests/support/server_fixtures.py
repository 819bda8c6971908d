"""Starting the stub server and real ones, without a sweep."""

import json
import shlex
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import tiny_models
from gensweep.engines.base import Decoding, ModelInfo, Setup
from gensweep.runtime.server_process import ServerProcess
from gensweep.specs.job import Job
from gensweep.specs.servers import LaunchedServer, Request
from gensweep.specs.targets import Artifact, Environment

STUB = Path(__file__).with_name("stub_server.py")
MODEL = ModelInfo("llama", "LlamaForCausalLM", False, 512, 256, (2,), 0, None)


def build_stub_command(flags=""):
    """A variant's `command` that starts the stub."""
    return f"{shlex.join([sys.executable, str(STUB)])} --port {{port}} {flags}"


@contextmanager
def run_stub(flags=""):
    """Yield a running stub's URL, which ends in /v1."""
    command = shlex.split(build_stub_command(flags).replace("{port}", "0"))
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline().split()[-1])}/v1"
        finally:
            process.kill()


def read_stub_stats(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url.removesuffix("/v1") + "/stats") as response:
        return json.load(response)


def create_server(server, directory, source=None, setup=None, context_tokens=128, **job_fields):
    """A ServerProcess for the model in `source`, or its export in `directory`/artifact.

    A string for `server` is the user's `command`.
    """
    if isinstance(server, str):
        server = LaunchedServer("server", "", "", "unknown", command=server)
    source, setup = source or directory, setup or Setup(MODEL, "fp32")
    artifact = Artifact(directory, "torch", Environment(), setup, source, False, source)
    job = Job(directory / "job.log", sys.stderr, directory, [], **job_fields)
    return ServerProcess(server, artifact, job, context_tokens, threads=1)


def make_requests(count, max_new_tokens=4, **decoding):
    """Requests of four tokens, and four words, that share the first two."""
    texts = [f"one two {index} four" for index in range(count)]
    return [
        Request(
            [8, 9, 10 + index, 7],
            text,
            [{"role": "user", "content": text}],
            Decoding(max_new_tokens, **decoding),
        )
        for index, text in enumerate(texts)
    ]


def build_servable_model(directory):
    """A tiny model that writes only printable ASCII, so that its text is its tokens, and often
    ends its sequence."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(tiny_models.build_model(directory))
    tokenizer = AutoTokenizer.from_pretrained(directory)
    with torch.no_grad():
        for weight in model.parameters():
            weight.data = weight.data.clone()  # off the memory map of the file about to be replaced
        for token, row in enumerate(model.get_output_embeddings().weight):
            text = tokenizer.decode([token], skip_special_tokens=True)
            is_printable = bool(text) and text.isascii() and text.isprintable()
            row *= 1.5 if token == tiny_models.EOS else is_printable
    model.save_pretrained(directory)
    return model, tokenizer
