"""Small results that planning computes once and later runs read."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic_core import to_json

from gensweep.store.cache import read_json, write_atomically


def memoize_on_disk[T](cache_dir: Path, key: str, kind: type[T], compute: Callable[[], T]) -> T:
    """The stored result for `key`; `compute` runs if it is absent or damaged."""
    file = cache_dir / "pins" / "memo" / f"{key}.json"
    with suppress(OSError, ValueError):
        return read_json(file, kind)
    result = compute()
    write_atomically(file, to_json(result))
    return result
