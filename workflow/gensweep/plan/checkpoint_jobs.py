"""Planning the jobs that turn a Hub repository or a directory into one that engines can load."""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from gensweep.config.model import Model
from gensweep.core.errors import UserError
from gensweep.core.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, filter_files
from gensweep.core.tokenizer_files import TOKENIZER_FILES
from gensweep.plan.checkpoints import Contents, Repository, inspect_repository
from gensweep.plan.fingerprints import FileDigests
from gensweep.plan.graph import Graph, PlannedJob
from gensweep.specs.inputs import DownloadSpec, NormalizationSpec
from gensweep.store import hub
from gensweep.store.cache import compute_digest, get_entry_path
from gensweep.store.code_digest import digest_modules
from gensweep.store.memo import memoize_on_disk

DOWNLOADED_FILES = ("*config.json", "*token*.json", "vocab*", *TOKENIZER_FILES)
IGNORED_FILES = ("*.md", "*.yaml", "*.yml", "*.log", ".*")
# Unless transformers loads them, these are other copies of the weights.
ALTERNATIVE_WEIGHTS = ("model*.safetensors*", "consolidated*.safetensors*")
REMOTE_CLASS_PREFIX = re.compile(
    r'"([\w.-]+(?:/[\w.-]+)?)--(?=\w+\.\w+")'
)  # "org/repo--file.Class"


@dataclass(frozen=True)
class Checkpoint:
    """A directory with a model or an adapter, which exists once `job` has run."""

    repository: Repository
    contents: Contents
    digest: str  # of the repository's files
    key: str  # of what the directory holds
    directory: Path
    files: list[str]
    job: PlannedJob | None

    def get_paths(self, *patterns: str) -> dict[str, Path]:
        """Where the files that match a pattern will be."""
        return {name: self.directory / name for name in filter_files(self.files, *patterns)}


@dataclass
class CheckpointPlanner:
    """Adds download_model's jobs, and those of prepare_model that normalize a directory."""

    graph: Graph
    cache_dir: Path
    digests: FileDigests
    refresh: bool

    def open_repository(self, source: str, revision: str = "main") -> Repository:
        """The directory, or the Hub repository at its pinned commit."""
        if Path(source).is_absolute():
            return Repository(source, hub.read_directory_pin(Path(source), self.cache_dir))
        pin = hub.pin_repository(source, revision, self.cache_dir, self.refresh)
        return Repository(source, pin)

    def plan_download(self, repository: Repository, model: Model, is_adapter: bool) -> Checkpoint:
        """The repository's files as they are."""
        source, pin = repository.source, repository.pin
        patterns = *DOWNLOADED_FILES, *["*.py"] * model.trust_remote_code
        files = filter_files(pin.files, *patterns)
        if not pin.commit and model.weights != "random":  # a plug-in may read any file
            files = sorted(set(pin.files) - set(filter_files(pin.files, *IGNORED_FILES)))
        digest = pin.commit or compute_digest(
            {name: self.digests.digest_path(Path(source, name), Path(source)) for name in files}
        )
        settings = is_adapter, model.weights, model.allow_pickle
        key = compute_digest(digest, files, settings, digest_modules("plan.checkpoints"))
        inspect = partial(inspect_repository, repository, model, is_adapter)
        contents = memoize_on_disk(self.cache_dir, key, Contents, inspect)
        if not pin.commit:
            return Checkpoint(repository, contents, digest, digest, Path(source), files, None)
        files = files + contents.weight_files
        entry = get_entry_path(self.cache_dir, "download_model", source, pin.commit, files)
        spec = DownloadSpec(entry, source, pin.commit, files)
        job = self.graph.add("download_model", source, spec, entries=[entry])
        return Checkpoint(repository, contents, digest, entry.name, entry / "model", files, job)

    def plan_normalization(
        self,
        checkpoint: Checkpoint,
        model: Model,
        name: str,
        documents: dict[str, dict[str, Any]],
        is_adapter: bool = False,
    ) -> Checkpoint:
        """A corrected view of the checkpoint if it needs one, with `documents` as JSON files."""
        contents, source = checkpoint.contents, checkpoint.directory
        hidden = () if is_adapter else (ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *ALTERNATIVE_WEIGHTS)
        excluded = set(filter_files(checkpoint.files, *hidden))
        if contents.weight_files:
            excluded -= set(contents.weight_files)
        else:  # no engine loads this directory through transformers
            excluded = set()
        code_files, localized = self._localize_code(checkpoint, model)
        documents = contents.documents | localized | documents
        if not (excluded or documents or contents.unused_tensors):
            return checkpoint

        own_files = [file for file in checkpoint.files if file not in excluded]
        links = {file: source / file for file in own_files} | code_files
        code_digests = [self.digests.digest_path(path) for path in code_files.values()]
        code = digest_modules("stages.preparation.normalization")
        changes = own_files, documents, contents.unused_tensors, code_digests, code
        key = compute_digest(checkpoint.key, changes)
        # Links break or change with their targets, so each location has its own entry.
        entry = get_entry_path(self.cache_dir, "prepare_model", name, key, links)
        spec = NormalizationSpec(entry, source, links, documents, contents.unused_tensors)
        job = self.graph.add("prepare_model", name, spec, [checkpoint.job], [entry])
        if not checkpoint.repository.pin.commit:  # jobs that read the view notice edits too
            for file in own_files:
                self.digests.digest_path(source / file, entry / "model")
        files = sorted({*links, *documents})
        return replace(checkpoint, key=key, directory=entry / "model", files=files, job=job)

    def _localize_code(
        self, checkpoint: Checkpoint, model: Model
    ) -> tuple[dict[str, Path], dict[str, dict[str, Any]]]:
        """Modules that an `auto_map` names in other repositories, and configs that name them
        locally. Engines run offline, so transformers could not fetch them."""
        code_files: dict[str, Path] = {}
        documents = {}
        for name, config in (
            checkpoint.contents.auto_maps.items() if model.trust_remote_code else ()
        ):
            auto_map = json.dumps(config["auto_map"])
            for repo in sorted(set(REMOTE_CLASS_PREFIX.findall(auto_map))):
                for file, path in self.open_repository(repo).get_paths("*.py").items():
                    if code_files.setdefault(file, path).read_bytes() != path.read_bytes():
                        raise UserError(
                            f"{model.source}: auto_map names two repositories that differ in "
                            f"{file}. Copy the code into the model's directory."
                        )
            documents[name] = config | {
                "auto_map": json.loads(REMOTE_CLASS_PREFIX.sub('"', auto_map))
            }
        return code_files, documents
