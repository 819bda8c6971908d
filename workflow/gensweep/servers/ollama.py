"""Ollama, through its native API: the OpenAI one lacks top_k, and always applies a template."""

import shlex
import shutil
import socket
from typing import Any, ClassVar

from gensweep.core.errors import EngineFailure
from gensweep.servers.base import HOST, Fetch, Launcher
from gensweep.servers.gguf_files import GGUF_PRECISIONS, find_served_file
from gensweep.servers.messages import Call, Chunk, Json, Request
from gensweep.servers.programs import find_executable, read_program_version
from gensweep.servers.text_prompts import TextPrompts
from gensweep.store.fingerprint import compute_sha256

MODEL_NAME = "gensweep"
SCRIPT = """\
{program} serve &
server=$!
trap 'kill $server' EXIT INT TERM
until {program} list >/dev/null 2>&1; do kill -0 $server; sleep 0.2; done
printf '%s\\n' {modelfile} >Modelfile
{program} create {name} -f Modelfile
wait $server"""
INSTALLATION = (
    "Install it with `brew install ollama`, or with `conda create -n ollama -c conda-forge ollama` "
    "and add that environment's bin directory to PATH: it crashes in one that has llama.cpp."
)


class Ollama(Launcher):
    export_engine = "llamacpp"
    precisions = GGUF_PRECISIONS
    default_precision = "q8_0"
    options: ClassVar = {
        "parallel": "requests decoded at once; the default is 1",
        "flash_attention": "true or false; the default is the server's choice",
        "variables": "further environment variables, as one string of NAME=VALUE words",
    }
    can_force_length = False
    health_path = "/api/version"
    ignored_variables = ("OLLAMA_",)

    @classmethod
    def find_program(cls, python: str | None) -> tuple[str, str]:
        program = find_executable("ollama", INSTALLATION)
        # It prints a running server's version if it finds one, so give it a port that refuses.
        with socket.socket() as closed_port:
            closed_port.bind((HOST, 0))
            variables = {"OLLAMA_HOST": f"{HOST}:{closed_port.getsockname()[1]}"}
            return program, read_program_version(program, r"version is (\S+)", variables)

    def prepare_files(self) -> None:
        """Copy the GGUF file into Ollama's store. Ollama changes the mtime of a linked one."""
        file = find_served_file(self.launch.path)
        self.digest = compute_sha256(file)
        blob = self.launch.directory / "models" / "blobs" / f"sha256-{self.digest}"
        blob.parent.mkdir(parents=True)
        shutil.copyfile(file, blob)

    def build_command(self) -> list[str]:
        return [self.launch.program, "serve"]

    def build_variables(self) -> dict[str, str]:
        launch, options = self.launch, self.launch.setup.options
        variables = {"OLLAMA_NUM_PARALLEL": str(options.get("parallel", 1))}
        if "flash_attention" in options:
            variables["OLLAMA_FLASH_ATTENTION"] = str(int(options["flash_attention"]))
        return {
            **variables,
            **dict(word.split("=", 1) for word in self.split_option("variables")),
            "HOME": str(launch.directory),
            "OLLAMA_HOST": f"{HOST}:{launch.port}",
            "OLLAMA_MODELS": str(launch.directory / "models"),
            "OLLAMA_KEEP_ALIVE": "-1",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NOPRUNE": "1",
        }

    def render_script(self) -> str:
        """Ollama serves only what has been imported into its store."""
        launch, program = self.launch, shlex.quote(self.launch.program)
        modelfile = [
            f"FROM {find_served_file(launch.path)}",
            *(f"PARAMETER {name} {value}" for name, value in self._build_loading_options().items()),
        ]
        return SCRIPT.format(program=program, modelfile=shlex.join(modelfile), name=MODEL_NAME)

    def connect(self, fetch: Fetch) -> dict[str, Any]:
        files = {"model.gguf": f"sha256:{self.digest}"}
        fetch("/api/create", {"model": MODEL_NAME, "files": files, "stream": False})

        def count_prompt_tokens(text: str) -> int | None:
            body = self._build_body(text, {"num_predict": 1}) | {"stream": False}
            return fetch("/api/generate", body).get("prompt_eval_count")

        self.text_prompts = TextPrompts(self.launch, count_prompt_tokens)
        [model] = fetch("/api/ps")["models"]
        if model["context_length"] < self.launch.context_tokens:
            raise EngineFailure(
                f"Ollama's context holds {model['context_length']} tokens, and a request needs "
                f"{self.launch.context_tokens}"
            )
        return {
            "context_tokens": model["context_length"],
            "quantization": model["details"]["quantization_level"],
            "gpu_share": model["size_vram"] / model["size"],
        }

    def _build_loading_options(self) -> Json:
        """A request whose loading options differ from the last one's reloads the model."""
        setup = self.launch.setup
        return {
            "num_ctx": self.launch.context_tokens + 1,
            "num_thread": setup.threads,
            "num_gpu": 0 if setup.device == "cpu" else 999,  # layers
        }

    def _build_body(self, text: str, sampling: Json) -> Json:
        return {
            "model": MODEL_NAME,
            "prompt": text,
            "raw": True,
            "stream": True,
            "truncate": False,
            "shift": False,
            "options": self._build_loading_options() | sampling,
        }

    def build_call(self, request: Request) -> Call:
        decoding = request.decoding
        sampling = {
            "num_predict": decoding.max_new_tokens,
            "stop": list(request.stop),
            "temperature": decoding.temperature,
            "top_k": decoding.top_k,
            "top_p": decoding.top_p,
            "min_p": 0,
            "typical_p": 1,
            "repeat_penalty": decoding.repetition_penalty,
            "repeat_last_n": len(request.tokens) + decoding.max_new_tokens,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": decoding.seed,
        }
        body = self._build_body(self.text_prompts.render(request), sampling)
        if request.json_schema is not None:
            body["format"] = request.json_schema
        return Call("/api/generate", body)

    def parse_event(self, event: Json) -> Chunk:
        return Chunk(
            event.get("thinking", "") + event["response"],
            finish_reason=event.get("done_reason"),
            prompt_tokens=event.get("prompt_eval_count"),
            completion_tokens=event.get("eval_count"),
        )
