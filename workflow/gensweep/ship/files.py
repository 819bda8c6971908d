"""Copying a cell's artifacts, tokenizer and code. Links are followed, so nothing points back."""

import json
import re
import shutil
from collections.abc import Iterable
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from gensweep.core.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PICKLED_WEIGHTS,
    SAFE_WEIGHTS,
    filter_files,
    list_weight_files,
)
from gensweep.core.paths import PACKAGE
from gensweep.core.tokenizer_files import TOKENIZER_FILES
from gensweep.data import tokenizer
from gensweep.engines import BUILT_IN
from gensweep.engines.base import TUNED, TUNED_RECIPE
from gensweep.plan.cells import SERVER_ROOTS
from gensweep.plan.checkpoint_jobs import IGNORED_FILES
from gensweep.plan.fingerprints import digest_plugin, fingerprints_by_root
from gensweep.runtime.refresher import get_refresh_refusal
from gensweep.servers import LAUNCHERS
from gensweep.servers.model_directory import FLOAT_PRECISIONS, write_generation_config
from gensweep.ship.measured_cell import MeasuredCell
from gensweep.ship.standalone.settings import (
    DECODER_DIRECTORY,
    TOKENIZER_DIRECTORY,
    ModelSettings,
    RefreshSettings,
)
from gensweep.specs.servers import Endpoint
from gensweep.specs.targets import Artifact
from gensweep.store.code_digest import WORKER, find_imported_files, list_module_files

FORK_SERVER = "worker.fork_server"  # started by name
ADAPTER_DIRECTORY, BASE_DIRECTORY = "adapter", "base"
CONFIG_FILES = ("config.json", "generation_config.json")
TRAINING_FILES = (
    *("*.jsonl", "*.csv", "*.tsv", "*.xlsx", "*.parquet", "*.arrow"),
    *("checkpoint-*/*", "runs/*", "wandb/*", "optimizer.*", "training_args.bin"),
    *("train*", "*prompts*", "data/*"),
)


def copy_files(source: Path, names: Iterable[str | Path], target: Path) -> None:
    """Copy the files with these relative paths."""
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)


def _list_files(directory: Path, excluded: Iterable[Path] = ()) -> list[str]:
    """Relative paths, without hidden files, bytecode and whatever lies in `excluded`."""
    skipped = {path.resolve() for path in excluded}
    names = []
    for path in sorted(directory.iterdir()):
        if path.name.startswith((".", "__pycache__")) or path.resolve() in skipped:
            continue
        is_directory = path.is_dir()
        children = _list_files(path, skipped) if is_directory else []
        names += [f"{path.name}/{name}" for name in children] if is_directory else [path.name]
    return names


def _select_tokenizer_files(names: list[str], artifact: Artifact) -> list[str]:
    code = _list_model_code(artifact.source) if artifact.setup.model.trust_remote_code else []
    return filter_files(names, *TOKENIZER_FILES, "config.json", *code)


def _list_model_code(directory: Path) -> list[str]:
    """The modules that an `auto_map` names, with their imports. A training script is not one."""
    texts = (file.read_text("utf-8") for file in directory.glob("*config.json"))
    maps = json.dumps([json.loads(text).get("auto_map") for text in texts])
    files = [directory / f"{module}.py" for module in re.findall(r'(\w+)\.\w+"', maps)]
    found = find_imported_files(filter(Path.is_file, files), directory)
    return [str(file.relative_to(directory)) for file in found]


def copy_tokenizer(cell: MeasuredCell, directory: Path) -> None:
    """The model's own tokenizer files, and the decoder of generated tokens."""
    source, target = cell.tokenizer_source, cell.runner.target
    names = _select_tokenizer_files(_list_files(source, cell.private_paths), target)
    copy_files(source, names, directory / TOKENIZER_DIRECTORY)
    copy_files(target.tokenizer, [tokenizer.FILE], directory / DECODER_DIRECTORY)


def copy_model(cell: MeasuredCell, artifact: Artifact, directory: Path, name: str) -> ModelSettings:
    """Copy the artifact into `directory`/`name`, and any plug-in beside it."""
    setup, path, server = artifact.setup, artifact.path, cell.runner.server
    relative_path, engine = Path(name), artifact.engine
    if path.is_file():
        relative_path /= path.name
        stem, separator, _ = path.name.rpartition("-00001-of-")  # a split GGUF file
        shards = [f.name for f in path.parent.iterdir() if separator and f.name.startswith(stem)]
        copy_files(
            path.parent, filter_files(shards, "*-of-*.gguf") or [path.name], directory / name
        )
    elif not isinstance(server, Endpoint):
        copy_files(path, _select_artifact_files(cell, artifact), directory / name)
    if server and LAUNCHERS[server.launcher].precisions == FLOAT_PRECISIONS:
        source = directory / TOKENIZER_DIRECTORY  # so that the launch command can name `name`
        names = _select_tokenizer_files(_list_files(source), artifact)
        missing = [one for one in names if not (directory / name / one).exists()]
        copy_files(source, missing, directory / name)
        write_generation_config(setup.model, directory / name)
    if engine not in BUILT_IN:
        file, _, class_name = engine.rpartition(":")
        plugin_files = [one.relative_to(Path(file).parent) for one in _list_plugin_files(engine)]
        copy_files(Path(file).parent, plugin_files, directory / f"{name}_plugin")
        engine = f"{name}_plugin/{Path(file).name}:{class_name}"
    if setup.adapter:
        adapter = Path(setup.adapter)
        weights = next(name for name in ADAPTER_WEIGHTS if (adapter / name).exists())
        copy_files(adapter, [ADAPTER_CONFIG, weights], directory / ADAPTER_DIRECTORY)
        setup = replace(setup, adapter=ADAPTER_DIRECTORY)
    device = setup.device.partition(":")[0]  # CUDA_VISIBLE_DEVICES selects another GPU
    setup = replace(setup, threads=cell.timing.threads, device=device)
    return ModelSettings(engine, relative_path, setup)


def _select_artifact_files(cell: MeasuredCell, artifact: Artifact) -> list[str]:
    """A model's own directory may also hold checkpoints, optimizer states and training data."""
    path = artifact.path
    names = _list_files(path, cell.private_paths)
    if path != artifact.source or artifact.supplied:
        return [name for name in names if name != TUNED_RECIPE]  # it holds the user's prompts
    if artifact.engine not in BUILT_IN:  # it may read any file
        patterns = *IGNORED_FILES, *TRAINING_FILES
        return [name for name in names if not any(fnmatch(name, glob) for glob in patterns)]
    return _select_checkpoint_files(path, names, artifact)


def _select_checkpoint_files(path: Path, names: list[str], artifact: Artifact) -> list[str]:
    weights = list_weight_files((*SAFE_WEIGHTS, *PICKLED_WEIGHTS), names, path.joinpath)
    others = *filter_files(names, *CONFIG_FILES), *_select_tokenizer_files(names, artifact)
    return sorted({*weights, *others})


def copy_refresh_inputs(
    cell: MeasuredCell, model: ModelSettings, directory: Path, include_prompts: bool
) -> RefreshSettings:
    """Copy the base model and any calibration, unless the cell has no use for a refresh."""
    runner, target = cell.runner, cell.runner.target
    if refusal := get_refresh_refusal(runner):
        return RefreshSettings(refusal=refusal)
    if not (runner.adapter or cell.trial.times_refresh):
        return RefreshSettings(refusal="it needs a model's `adapter`, or `refresh_every`")
    if target.setup.precision == TUNED and target.engine in BUILT_IN:
        if not include_prompts:
            return RefreshSettings(
                refusal="a tuned mix is rounded on your prompts; ship with --include-prompts"
            )
        copy_files(target.path, [TUNED_RECIPE], directory / model.path)
    base = model.path
    if runner.base and runner.base != target.path and not target.setup.adapter:
        base, names = Path(BASE_DIRECTORY), _list_files(runner.base, cell.private_paths)
        copy_files(
            runner.base, _select_checkpoint_files(runner.base, names, target), directory / base
        )
    return RefreshSettings(base, has_export_environment=bool(target.export_environment))


def _list_plugin_files(engine: str) -> list[Path]:
    file = Path(engine.rpartition(":")[0])
    digest_plugin(file)
    return sorted(fingerprints_by_root[file])


def copy_code(cell: MeasuredCell, directory: Path) -> None:
    """run.py, and under lib/ the modules of gensweep that it and the engines import."""
    engines = [artifact.engine for artifact in cell.runner.artifacts]
    roots = ["ship.standalone.command"]
    if cell.runner.server:
        roots += SERVER_ROOTS
    else:
        roots += [WORKER, *(f"engines.{name}.engine" for name in engines if name in BUILT_IN)]
        roots += [FORK_SERVER] * (engines[0] == "torch")
    files = list_module_files(*roots)
    plugins = [
        file for name in engines if name not in BUILT_IN for file in _list_plugin_files(name)
    ]
    files |= find_imported_files(plugins, PACKAGE.parent)
    names = [file.relative_to(PACKAGE) for file in files if file.is_relative_to(PACKAGE)]
    copy_files(PACKAGE, names, directory / "lib" / PACKAGE.name)
    copy_files(PACKAGE / "ship" / "standalone", ["run.py"], directory)
