"""Completing a config.json that leaves sizes to the defaults of its class in transformers."""

import json
import os
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gensweep.core.model_files import CONTEXT_KEYS, get_text_config
from gensweep.core.variables import PRIVACY_VARIABLES
from gensweep.store.cache import compute_digest
from gensweep.store.memo import memoize_on_disk

# A child process keeps transformers out of the planner. `for_model` runs no remote code.
SCRIPT = """
import json, sys
sys.modules["torch"] = None
from transformers import AutoConfig
print(AutoConfig.for_model(**json.load(sys.stdin)).to_json_string(use_diff=False))
"""


def complete_config(config: dict[str, Any], cache_dir: Path | None) -> dict[str, Any]:
    """`config`, with its class's defaults if it omits the vocabulary size or the context."""
    text = get_text_config(config)
    has_context = config.get("is_encoder_decoder") or any(key in text for key in CONTEXT_KEYS)
    if "model_type" not in config or ("vocab_size" in text and has_context):
        return config
    if cache_dir is None:
        return _resolve_config(config)
    key = compute_digest(config, version("transformers"), SCRIPT)
    return memoize_on_disk(cache_dir, key, dict[str, Any], partial(_resolve_config, config))


def _resolve_config(config: dict[str, Any]) -> dict[str, Any]:
    process = subprocess.run(
        [sys.executable, "-P", "-c", SCRIPT],
        input=json.dumps(config).encode(),
        capture_output=True,
        env=os.environ | PRIVACY_VARIABLES,
        check=False,
    )
    if process.returncode:  # transformers has no such model_type, or rejects a value
        return config
    resolved = json.loads(process.stdout)
    is_nested = isinstance(resolved.get("text_config"), dict)
    return dict(resolved | config | ({"text_config": resolved["text_config"]} if is_nested else {}))
