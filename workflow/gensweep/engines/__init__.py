"""Finding an engine by name, and asking its declarations what it can do."""

import importlib
import importlib.util
import pkgutil
import sys
from pathlib import Path

from gensweep.core.errors import suggest_choice
from gensweep.engines.base import FEATURES, Decoding, Engine, Setup

BUILT_IN = tuple(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def load_engine_class(name: str) -> type[Engine]:
    """A built-in engine's class, which its module calls ENGINE, or a user's `file.py:Class`."""
    if name in BUILT_IN:
        built_in: type[Engine] = importlib.import_module(f"{__name__}.{name}.engine").ENGINE
        return built_in
    file, _, class_name = name.rpartition(":")
    spec = importlib.util.spec_from_file_location(f"gensweep_plugin_{Path(file).stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(Path(file).parent))
    spec.loader.exec_module(module)
    plugin = getattr(module, class_name)
    return plugin if issubclass(plugin, Engine) else type(class_name, (plugin, Engine), {})


def get_unsupported_reason(
    engine: type[Engine], setup: Setup, decoding: Decoding | None = None, batch_size: int = 1
) -> str | None:
    """Why `engine` cannot do this, or None. Without `decoding`, only loading is in question."""
    if engine.precisions and setup.precision not in engine.precisions:
        hint = suggest_choice(setup.precision, engine.precisions)
        return f"the engine has no {setup.precision}. {hint}"
    if setup.device.partition(":")[0] not in engine.devices:
        return f"the engine runs on {' and '.join(engine.devices)}, not on {setup.device}"
    needed = {
        "encoder_decoder": setup.model.encoder_decoder,
        "compile": setup.compile,
        "session": setup.role != "plain",
        "batch": batch_size > 1,
    }
    if decoding:
        needed["beams"] = decoding.num_beams > 1
        needed["sampling"] = decoding.temperature > 0
        needed["repetition_penalty"] = decoding.repetition_penalty != 1
        needed["logprobs"] = decoding.logprobs
    for feature, is_needed in needed.items():
        if is_needed and feature not in engine.features:
            return f"the engine does not support {FEATURES[feature]}"
    return engine.refuses(setup, decoding, batch_size)
