"""Hugging Face datasets, by name or from a directory, through the optional `datasets` library."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gensweep.config.dataset import Dataset
from gensweep.core.errors import UserError, suggest_choice

_PREFERRED_SPLITS = ("test", "validation", "train")


def require_library(name: str) -> None:
    if find_spec("datasets") is None:
        raise UserError(
            f"`hub: {name}` needs the datasets library. Install it with "
            "`make install` or `pip install '.[datasets]'` in gensweep's checkout."
        )


def _load(name: str, dataset: Dataset) -> Any:
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a usage ping, also sent for local files
    if any(Path(name, marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        return datasets.load_from_disk(name)
    load = partial(datasets.load_dataset, name, name=dataset.subset, revision=dataset.revision)
    splits = load()
    first = next(iter(splits.values()))
    if first.info.builder_name != "csv":
        return splits
    # Its CSV reader guesses types, and would turn `NA` into a missing value and `007` into 7.
    text = datasets.Features(dict.fromkeys(first.column_names, datasets.Value("string")))
    return load(features=text, na_filter=False)


def _remove_media(table: Any) -> Any:
    """Decoding images and sound is slow, and needs libraries that a prompt does not."""
    return table.remove_columns(
        [n for n, kind in table.features.items() if hasattr(kind, "decode")]
    )


def load_split(name: str, dataset: Dataset) -> tuple[Any, str | None]:
    """The table of records, and its split's name if the dataset has splits."""
    require_library(name)
    try:
        loaded = _load(name, dataset)
    except Exception as error:  # the library raises a dozen unrelated types
        raise UserError(
            f"The dataset {name} cannot be loaded: {error.__cause__ or error}\n"
            "Check `hub:` and `subset:`; for a gated dataset, run `hf auth login`."
        ) from error
    if not isinstance(loaded, dict):
        if dataset.split:
            raise UserError(f"The dataset {name} has no splits. Remove `split:`.")
        return _remove_media(loaded), None
    usual = list(loaded) if len(loaded) == 1 else [s for s in _PREFERRED_SPLITS if s in loaded]
    split = dataset.split or next(iter(usual), "test")
    if split not in loaded:
        raise UserError(
            f"The dataset {name} has no `split:` {split!r}. {suggest_choice(split, loaded)}"
        )
    return _remove_media(loaded[split]), split
