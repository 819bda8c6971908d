"""Pinning a Hub repository: asked once for its commit and file list, and then never again."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from gensweep.core.errors import UserError
from gensweep.core.model_files import (
    ADAPTER_CONFIG,
    TensorHeader,
    read_configs,
    read_tensor_headers,
)
from gensweep.core.variables import PRIVACY_VARIABLES
from gensweep.store.cache import get_entry_path, read_json, write_atomically
from gensweep.store.model_config import complete_config

CONFIGS = ("config.json", "generation_config.json", ADAPTER_CONFIG)
RATE_LIMIT_DELAYS_S = (1, 4, 15)  # before each retry, where the Hub sends no Retry-After
MAX_RETRY_AFTER_S = 60


@dataclass(frozen=True)
class Pin:
    """A repository at one commit, or a directory."""

    commit: str | None
    files: list[str]
    config: dict[str, Any]
    generation: dict[str, Any]
    parameters: int | None = None
    sizes: dict[str, int] = field(default_factory=dict)  # in bytes, where the Hub gave them


@contextmanager
def translate_hub_errors(repo: str, revision: str, kind: str = "model") -> Iterator[None]:
    """Turns the Hub client's errors into what is wrong and what to do."""
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        try:
            yield
        except (errors.LocalEntryNotFoundError, ValueError) as error:
            # hf_hub_download wraps the error of its HEAD request.
            wrapped = errors.HfHubHTTPError, httpx.TransportError, errors.OfflineModeIsEnabled
            if isinstance(error.__cause__, wrapped):
                raise error.__cause__ from None
            raise
    except errors.GatedRepoError:
        raise UserError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then {log_in}."
        ) from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{repo} has no revision {revision!r}. Check `revision`.") from None
    except errors.RepositoryNotFoundError:
        raise UserError(
            f"{repo} is not a directory, and the Hub has no such public {kind}. "
            f"Check the spelling; if it is private, {log_in}."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429:
            raise RateLimited(repo, error.response.headers.get("Retry-After", "")) from None
        if status == 403:
            raise UserError(
                f"the Hub denied access to {repo} (HTTP 403). Check the spelling, and that your "
                f"token may read this {kind}; a fine-grained token needs that permission."
            ) from None
        if status in (401, 404):
            raise UserError(
                f"{repo} is not a directory, and the Hub refused it (HTTP {status}). "
                f"Check the spelling; if it is private or gated, {log_in}."
            ) from None
        raise Unreachable(repo, f"HTTP {status}") from None
    except (
        httpx.TransportError,
        errors.OfflineModeIsEnabled,
        errors.LocalEntryNotFoundError,
    ) as error:
        raise Unreachable(repo, type(error).__name__) from None


class Unreachable(UserError):
    """The Hub gave no answer about the model."""

    def __init__(self, repo: str, cause: str) -> None:
        super().__init__(
            f"could not reach the Hub for {repo} ({cause}). Check the network, HF_ENDPOINT and "
            "HF_HUB_OFFLINE and run again, or name a local directory."
        )


class RateLimited(Unreachable):
    """The Hub answered with HTTP 429."""

    def __init__(self, repo: str, retry_after: str) -> None:
        UserError.__init__(
            self,
            f"the Hub's rate limit refused requests for {repo} (HTTP 429). Run again in a few "
            "minutes, or log in with `hf auth login` for a higher limit.",
        )
        self.retry_after_s = int(retry_after) if retry_after.isdecimal() else None


def send_hub_request[T](
    repo: str, revision: str, request: Callable[[], T], kind: str = "model"
) -> T:
    """The result of `request`, with its errors translated. It is retried after HTTP 429."""
    os.environ.update(PRIVACY_VARIABLES)
    delays_s = iter(RATE_LIMIT_DELAYS_S)
    while True:
        try:
            with translate_hub_errors(repo, revision, kind):
                return request()
        except RateLimited as error:
            delay_s = next(delays_s, None)
            if delay_s is None or (error.retry_after_s or 0) > MAX_RETRY_AFTER_S:
                raise
            time.sleep(delay_s if error.retry_after_s is None else error.retry_after_s)


def download_file(repo: str, revision: str, name: str, force: bool = False) -> Path:
    """The file's path in the user's Hub cache. For a commit, a cached file costs no request."""
    os.environ.update(PRIVACY_VARIABLES)
    from huggingface_hub import constants, hf_hub_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    request = partial(hf_hub_download, repo, name, revision=revision, force_download=force)
    try:
        return Path(send_hub_request(repo, revision, request)).absolute()
    except OSError as error:
        if error.errno:
            raise UserError(
                f"could not write to {constants.HF_HUB_CACHE}: {error.strerror}. "
                "Free some space there or set HF_HUB_CACHE, and run again."
            ) from None
        raise UserError(f"downloading {repo}/{name} broke: {error} Run again.") from None


def download_intact_file(repo: str, commit: str, name: str, size: int | None) -> Path:
    """Like `download_file`, but a truncated copy in the Hub cache is replaced."""
    for force in (False, True):
        file = download_file(repo, commit, name, force)
        if size in (None, file.stat().st_size):
            with suppress(UserError):
                if file.suffix == ".safetensors":
                    read_tensor_headers(file)
                return file
    raise UserError(f"{repo}/{name} is damaged, even when fetched again. Try another revision.")


def fetch_tensor_headers(repo: str, commit: str, name: str) -> dict[str, TensorHeader]:
    """A safetensors file's header, from the Hub cache or by a range request."""
    os.environ.update(PRIVACY_VARIABLES)
    from huggingface_hub import HfApi, errors, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repo, name, revision=commit), str):
        with suppress(UserError):
            return read_tensor_headers(Path(cached))
    request = partial(HfApi().parse_safetensors_file_metadata, repo, name, revision=commit)
    try:
        tensors = send_hub_request(repo, commit, request).tensors
    except errors.SafetensorsParsingError:
        raise UserError(f"{repo}/{name} is not a safetensors file. Try another revision.") from None
    return {key: TensorHeader(t.dtype, t.shape, t.data_offsets) for key, t in tensors.items()}


def read_directory_pin(directory: Path, cache_dir: Path | None = None) -> Pin:
    """What a model's or an adapter's directory holds, with its config's defaults filled in."""
    pin = _read_snapshot(directory, None)
    return replace(pin, config=complete_config(pin.config, cache_dir))


def _read_snapshot(directory: Path, commit: str | None) -> Pin:
    paths = [*directory.iterdir(), *directory.glob("additional_chat_templates/*")]
    files = sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())
    is_adapter = ADAPTER_CONFIG in files and "config.json" not in files
    config, generation = ({}, {}) if is_adapter else read_configs(directory)
    return Pin(commit, files, config, generation)


def _get_pin_file(repo: str, revision: str, cache_dir: Path) -> Path:
    return get_entry_path(cache_dir, "pins", repo, revision) / "pin.json"


def read_pin(repo: str, revision: str, cache_dir: Path) -> Pin | None:
    """What the Hub said of a branch, tag or commit, if it has been asked."""
    try:
        return read_json(_get_pin_file(repo, revision, cache_dir), Pin)
    except (OSError, ValueError):
        return None


def pin_repository(repo: str, revision: str, cache_dir: Path, refresh: bool = False) -> Pin:
    """The pinned state of `repo`. Without the Hub, a copy in the user's Hub cache serves."""
    pin = _load_pin(repo, revision, cache_dir, refresh)
    return replace(pin, config=complete_config(pin.config, cache_dir))


def _load_pin(repo: str, revision: str, cache_dir: Path, refresh: bool) -> Pin:
    if not refresh and (known := read_pin(repo, revision, cache_dir)):
        return known
    os.environ.update(PRIVACY_VARIABLES)
    try:
        found = _fetch_pin(repo, revision)
    except Unreachable:
        from huggingface_hub import try_to_load_from_cache

        copies = [try_to_load_from_cache(repo, name, revision=revision) for name in CONFIGS]
        snapshot = next((Path(copy).parent for copy in copies if isinstance(copy, str)), None)
        if refresh or snapshot is None:
            raise
        return _read_snapshot(snapshot, snapshot.name)  # its file list may be partial: not kept
    for name in (found.commit or revision, revision):
        write_atomically(_get_pin_file(repo, name, cache_dir), to_json(found))
    return found


def pin_dataset(repo: str, revision: str, cache_dir: Path, refresh: bool = False) -> str:
    """The commit that a dataset's `revision` named when the Hub was first asked."""
    file = _get_pin_file(f"datasets/{repo}", revision, cache_dir)
    if file.exists() and not refresh:
        return read_json(file, str)
    os.environ.update(PRIVACY_VARIABLES)
    from huggingface_hub import HfApi

    request = partial(HfApi().dataset_info, repo, revision=revision, timeout=10)
    try:
        commit = str(send_hub_request(repo, revision, request, "dataset").sha)
    except Unreachable:
        if refresh:
            raise
        return revision  # the datasets library may have a copy; it is pinned once the Hub answers
    write_atomically(file, to_json(commit))
    return commit


def _fetch_pin(repo: str, revision: str) -> Pin:
    from huggingface_hub import HfApi, try_to_load_from_cache

    request = partial(HfApi().model_info, repo, revision=revision, timeout=10, files_metadata=True)
    info = send_hub_request(repo, revision, request)
    files = sorted(sibling.rfilename for sibling in info.siblings or ())
    copies = [download_file(repo, str(info.sha), name) for name in CONFIGS if name in files]
    if not copies:
        raise UserError(f"{repo} has no config.json. Name a model in the transformers format.")
    # Only a download by the branch's name lets the Hub cache find it offline. A name that
    # it knows is left alone: the user's other programs may rely on that commit's files.
    if try_to_load_from_cache(repo, copies[0].name, revision=revision) is None:
        download_file(repo, revision, copies[0].name)
    local = _read_snapshot(copies[0].parent, info.sha)
    parameters = info.safetensors.total if info.safetensors else None
    sizes = {file.rfilename: file.size for file in info.siblings or () if file.size is not None}
    return Pin(info.sha, files, local.config, local.generation, parameters, sizes)
