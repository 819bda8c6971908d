"""vLLM's OpenAI-compatible server, which takes and returns token ids."""

import shutil
import sys
import uuid
from pathlib import Path
from typing import Any, ClassVar

from gensweep.core.errors import UserError
from gensweep.engines.base import FLOAT_TYPES
from gensweep.servers.base import ARGS_OPTION, HOST, Fetch
from gensweep.servers.messages import Json, Request
from gensweep.servers.model_directory import (
    FLOAT_PRECISIONS,
    get_model_directory,
    link_model_directory,
)
from gensweep.servers.openai_api import OpenAiLauncher
from gensweep.servers.programs import read_package_version


class Vllm(OpenAiLauncher):
    precisions = FLOAT_PRECISIONS
    default_precision = "bf16"
    options: ClassVar = {
        "parallel": "the most requests decoded at once; the default is the server's",
        "gpu_memory_utilization": "the share of GPU memory that it takes",
        **ARGS_OPTION,
    }
    packages = ("vllm",)
    can_disable_cache = True
    health_path = "/models"
    ignored_variables = ("VLLM_API_KEY",)
    model_name = "gensweep"

    @classmethod
    def find_program(cls, python: str | None) -> tuple[str, str]:
        """`python`, or else ours or the one beside `vllm` on PATH: `vllm --version` is slow."""
        candidates = [python or sys.executable]
        if not python and (script := shutil.which("vllm")):
            candidates.append(str(Path(script).resolve().with_name("python")))
        for candidate in candidates:
            if version := read_package_version(candidate, "vllm"):
                return candidate, version
        raise UserError(
            f"vLLM is not installed for {' or '.join(candidates)}. Run `pip install vllm` in a "
            "virtual environment of its own, and put that environment's `vllm` on PATH."
        )

    def prepare_files(self) -> None:
        link_model_directory(self.launch)

    def build_command(self) -> list[str]:
        launch, setup = self.launch, self.launch.setup
        flags = {
            "--served-model-name": self.model_name,
            "--dtype": FLOAT_TYPES[setup.precision],
            "--max-model-len": launch.context_tokens,
            "--generation-config": "vllm",
            "--max-num-seqs": setup.options.get("parallel"),
            "--gpu-memory-utilization": setup.options.get("gpu_memory_utilization"),
        }
        return [
            *(launch.program, "-P", "-m", "vllm.entrypoints.cli.main", "serve"),
            str(get_model_directory(launch)),
            *(str(word) for flag in flags.items() if flag[1] is not None for word in flag),
            *("--enable-prompt-tokens-details", "--disable-uvicorn-access-log"),
            *(["--trust-remote-code"] if setup.model.trust_remote_code else []),
            *self.split_option("args"),
            *("--host", HOST, "--port", str(launch.port)),
        ]

    def build_variables(self) -> dict[str, str]:
        """Its own processes talk over loopback too."""
        return {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": HOST, "GLOO_SOCKET_IFNAME": "lo"}

    def connect(self, fetch: Fetch) -> dict[str, Any]:
        return {"context_tokens": fetch("/models")["data"][0].get("max_model_len")}

    def build_extra_fields(self, request: Request) -> Json:
        decoding = request.decoding
        fields: Json = {
            "return_token_ids": True,
            "top_k": decoding.top_k,
            "min_p": 0,
            "repetition_penalty": decoding.repetition_penalty,
            "stop_token_ids": list(self.launch.setup.model.eos_ids),
            # This never chooses an end-of-sequence id, while ignore_eos would write them.
            "min_tokens": decoding.max_new_tokens if decoding.force_length else 0,
        }
        return fields | ({"cache_salt": uuid.uuid4().hex} if request.disable_cache else {})
