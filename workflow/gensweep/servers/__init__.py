"""A launcher per server: how to start it, when it is ready, and how to ask it for tokens."""

from collections.abc import Mapping

from gensweep.servers.base import Launcher
from gensweep.servers.generic import GenericServer
from gensweep.servers.llama_server import LlamaServer
from gensweep.servers.ollama import Ollama
from gensweep.servers.transformers_serve import TransformersServe
from gensweep.servers.vllm import Vllm

LAUNCHERS: Mapping[str, type[Launcher]] = {
    "llama-server": LlamaServer,
    "ollama": Ollama,
    "transformers-serve": TransformersServe,
    "vllm": Vllm,
    "server": GenericServer,
}
