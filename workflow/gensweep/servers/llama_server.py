"""llama.cpp's server, through its native API, which returns token ids."""

from typing import Any, ClassVar

from gensweep.core.errors import EngineFailure
from gensweep.servers.base import ARGS_OPTION, HOST, Fetch, Launcher
from gensweep.servers.gguf_files import GGUF_PRECISIONS, find_served_file
from gensweep.servers.messages import Call, Chunk, Json, Request
from gensweep.servers.programs import find_executable, read_program_version

DEFAULT_PARALLEL = 4  # llama-server's own
INSTALLATION = (
    "Install it with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`."
)


class LlamaServer(Launcher):
    export_engine = "llamacpp"
    precisions = GGUF_PRECISIONS
    default_precision = "q8_0"
    options: ClassVar = {
        "parallel": f"slots: requests decoded at once; the default is {DEFAULT_PARALLEL}",
        "flash_attention": "true or false; the default is the server's choice, and false at fp32",
        **ARGS_OPTION,
    }
    can_disable_cache = True
    ignored_variables = ("LLAMA_ARG_", "LLAMA_API_KEY")

    @classmethod
    def find_program(cls, python: str | None) -> tuple[str, str]:
        program = find_executable("llama-server", INSTALLATION)
        return program, read_program_version(program, r"(?m)^version: (.+)")

    def build_command(self) -> list[str]:
        launch, setup = self.launch, self.launch.setup
        parallel = setup.options.get("parallel", DEFAULT_PARALLEL)
        is_fp32 = setup.precision == "fp32"
        flash_attention = setup.options.get("flash_attention", False if is_fp32 else None)
        flags = {
            "--model": find_served_file(launch.path),
            "--parallel": parallel,
            "--ctx-size": parallel * (launch.context_tokens + 1),  # a slot keeps one position free
            "--threads": setup.threads,
            "--flash-attn": {None: "auto", True: "on", False: "off"}[flash_attention],
            "--cache-ram": 0,  # or memory grows by up to 8 GB with the number of requests
            "--fit": "off",  # or layers that do not fit on the GPU move to the CPU
            **({"--device": "none"} if setup.device == "cpu" else {"--gpu-layers": "all"}),
            **({"--cache-type-k": "f32", "--cache-type-v": "f32"} if is_fp32 else {}),
        }
        return [
            launch.program,
            *(str(word) for flag in flags.items() for word in flag),
            *("--offline", "--no-webui"),
            *self.split_option("args"),
            *("--host", HOST, "--port", str(launch.port)),
        ]

    def connect(self, fetch: Fetch) -> dict[str, Any]:
        properties = fetch("/props")
        context_tokens = properties["default_generation_settings"]["n_ctx"]
        if context_tokens < self.launch.context_tokens:
            raise EngineFailure(
                f"a slot of llama-server holds {context_tokens} tokens, and a request needs "
                f"{self.launch.context_tokens}"
            )
        return {
            "parallel": properties["total_slots"],
            "context_tokens": context_tokens,
            "build": properties.get("build_info"),
        }

    def build_call(self, request: Request) -> Call:
        decoding = request.decoding
        banned_ids = self.launch.setup.model.eos_ids if decoding.force_length else ()
        body = {
            "prompt": request.tokens,
            "stream": True,
            "return_tokens": True,
            "cache_prompt": not request.disable_cache,
            "n_predict": decoding.max_new_tokens,
            "ignore_eos": decoding.force_length,
            "logit_bias": [[token, False] for token in banned_ids],
            "stop": list(request.stop),
            "samplers": ["penalties", "temperature", "top_k", "top_p"],  # transformers' order
            "temperature": decoding.temperature,
            "top_k": decoding.top_k,
            "top_p": decoding.top_p,
            "min_p": 0,
            "mirostat": 0,
            "repeat_penalty": decoding.repetition_penalty,
            "repeat_last_n": len(request.tokens) + decoding.max_new_tokens,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "seed": decoding.seed,
        }
        if request.json_schema is not None:
            body["json_schema"] = request.json_schema
        return Call("/completion", body)

    def parse_event(self, event: Json) -> Chunk:
        if not event["stop"]:
            return Chunk(event["content"], event["tokens"])
        return Chunk(
            event["content"],
            finish_reason="length" if event["stop_type"] == "limit" else "stop",
            prompt_tokens=event["tokens_evaluated"],
            completion_tokens=event["tokens_predicted"],
            cached_tokens=event["timings"].get("cache_n"),
        )
