"""The llamacpp engine's exports, as llama-server and Ollama load them."""

from pathlib import Path

from gensweep.core.errors import EngineFailure, Unsupported, UserError
from gensweep.engines.llamacpp.engine import FILE_TYPES, _find_gguf_file

GGUF_PRECISIONS = {name: name for name in FILE_TYPES}
# The entry tokenizer.ggml.model = "none": the key, the string type, the length and the value.
NO_TOKENIZER = (
    b"tokenizer.ggml.model" + (8).to_bytes(4, "little") + (4).to_bytes(8, "little") + b"none"
)
METADATA_BYTES = 2**20  # without a vocabulary, the metadata is far smaller than this


def find_served_file(path: Path) -> Path:
    """The GGUF file in an artifact. Servers write text, so it must have a tokenizer."""
    try:
        file = _find_gguf_file(path)
    except UserError as error:
        raise EngineFailure(str(error)) from None
    with file.open("rb") as stream:
        if NO_TOKENIZER in stream.read(METADATA_BYTES):
            raise Unsupported(
                "llama.cpp cannot convert this model's tokenizer, and a server needs it. "
                "Use engine: llamacpp, or name a GGUF file that has one with `artifact:`"
            )
    return file
