"""The torch engine's exports, as transformers serve and vLLM load them."""

import json
from pathlib import Path

from gensweep.engines.base import FLOAT_TYPES, ModelInfo
from gensweep.servers.base import Launch

FLOAT_PRECISIONS = {name: name for name in FLOAT_TYPES}
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".index.json")
GENERATION_CONFIG = "generation_config.json"


def get_model_directory(launch: Launch) -> Path:
    """The directory that the server loads."""
    return launch.directory / "model"


def link_model_directory(launch: Launch) -> None:
    """Fill it with links to the export's weights and the source's tokenizer."""
    directory = get_model_directory(launch)
    directory.mkdir()
    files = {f.name: f for f in launch.source.iterdir() if not f.name.endswith(WEIGHT_SUFFIXES)}
    files |= {file.name: file for file in launch.path.iterdir()}
    files.pop(GENERATION_CONFIG, None)
    for name, file in files.items():
        (directory / name).symlink_to(file)
    write_generation_config(launch.setup.model, directory)


def write_generation_config(model: ModelInfo, directory: Path) -> None:
    """It holds only the special ids: a server would apply the source's other settings wherever
    a request does not override them."""
    special_ids = {"eos_token_id": list(model.eos_ids) or None, "pad_token_id": model.pad_id}
    (directory / GENERATION_CONFIG).write_text(json.dumps(special_ids))
