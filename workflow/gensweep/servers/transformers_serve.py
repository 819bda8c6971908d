"""`transformers serve`, which takes text, and sampling settings as a generation config."""

import json
import math
import sys
from typing import Any, ClassVar

from gensweep.core.errors import Unsupported, UserError
from gensweep.engines.base import FLOAT_TYPES, Decoding, Setup
from gensweep.servers.base import ARGS_OPTION, HOST, Fetch
from gensweep.servers.messages import Json, Request
from gensweep.servers.model_directory import (
    FLOAT_PRECISIONS,
    get_model_directory,
    link_model_directory,
)
from gensweep.servers.openai_api import OpenAiLauncher
from gensweep.servers.programs import read_package_version
from gensweep.servers.text_prompts import TextPrompts

DEPENDENCIES = ("fastapi", "openai", "uvicorn")
BLOCK_TOKENS = 256
CPU_CACHE_REQUESTS = 32  # left to itself, continuous batching takes most of the machine's memory


class TransformersServe(OpenAiLauncher):
    precisions = FLOAT_PRECISIONS
    default_precision = "fp32"
    options: ClassVar = {
        "continuous_batching": "true decodes requests together; the default is one at a time",
        "attention": "transformers' attn_implementation, such as sdpa or eager",
        **ARGS_OPTION,
    }
    packages = ("transformers", "torch", "accelerate", *DEPENDENCIES)
    has_json_schema = False
    can_compile = True
    health_path = "/models"

    @classmethod
    def find_program(cls, python: str | None) -> tuple[str, str]:
        program = python or sys.executable
        if not (version := read_package_version(program, "transformers", *DEPENDENCIES)):
            raise UserError(
                f"`transformers serve` needs transformers, {', '.join(DEPENDENCIES)}. Install "
                f"them with `{program} -m pip install transformers {' '.join(DEPENDENCIES)}`."
            )
        return program, version

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding, has_messages: bool) -> str | None:
        if setup.options.get("continuous_batching") is True:
            if decoding.force_length or decoding.repetition_penalty != 1:
                return "continuous_batching ignores a forced length and a repetition penalty"
            if decoding.temperature:
                return "continuous_batching samples only as the model's generation config says"
        return super().refuses(setup, decoding, has_messages)

    def prepare_files(self) -> None:
        link_model_directory(self.launch)

    def build_command(self) -> list[str]:
        launch, setup = self.launch, self.launch.setup
        switches = {
            "--continuous-batching": setup.options.get("continuous_batching"),
            "--compile": setup.compile,
            "--trust-remote-code": setup.model.trust_remote_code,
        }
        attention = setup.options.get("attention")
        return [
            *(launch.program, "-P", "-m", "transformers.cli.transformers", "serve"),
            str(get_model_directory(launch)),
            *("--device", setup.device.partition(":")[0], "--dtype", FLOAT_TYPES[setup.precision]),
            *(["--attn-implementation", str(attention)] if attention else []),
            *(flag for flag, is_set in switches.items() if is_set),
            *self._build_cache_flags(),
            *self.split_option("args"),
            *("--host", HOST, "--port", str(launch.port)),
        ]

    def _build_cache_flags(self) -> list[str]:
        setup = self.launch.setup
        if setup.device != "cpu" or not setup.options.get("continuous_batching"):
            return []
        block_count = CPU_CACHE_REQUESTS * math.ceil(self.launch.context_tokens / BLOCK_TOKENS)
        return [
            *("--cb-block-size", str(BLOCK_TOKENS), "--cb-num-blocks", str(block_count)),
            *("--cb-max-batch-tokens", str(2 * BLOCK_TOKENS)),
        ]

    def connect(self, fetch: Fetch) -> dict[str, Any]:
        self.model_name = str(get_model_directory(self.launch))

        def count_prompt_tokens(text: str) -> int:
            body = {"model": self.model_name, "prompt": text, "max_tokens": 1}
            return int(fetch("/completions", body)["usage"]["prompt_tokens"])

        self.text_prompts = TextPrompts(self.launch, count_prompt_tokens)
        return {}  # it reports none

    def build_extra_fields(self, request: Request) -> Json:
        decoding = request.decoding
        if request.stop and self.launch.setup.options.get("continuous_batching"):
            raise Unsupported("continuous_batching ignores `stop`")
        generation_config = {
            "do_sample": decoding.temperature > 0,
            "top_k": decoding.top_k,
            "repetition_penalty": decoding.repetition_penalty,
            "min_new_tokens": decoding.max_new_tokens if decoding.force_length else 0,
        }
        # It takes a frequency penalty as a repetition penalty, which would replace ours.
        return {"generation_config": json.dumps(generation_config), "frequency_penalty": None}
