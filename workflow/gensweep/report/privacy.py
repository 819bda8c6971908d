"""What a report leaves out: absolute paths always, and users' texts on request."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

from gensweep.analysis.document import Document
from gensweep.analysis.redaction import redact_document

# A directory name may hold spaces only where the path fills the value or a pair of quotes.
_PATH = re.compile(
    r"""(?:^|(?<=['"]))(?P<spaced>/(?:[^\n/'"=:]*[^\s/'"=:]/)+)(?=[^\s/'"][^\n/'"]*/?(?:$|['"]))
    | (?:file://|(?<![\w./~…<])(?!//))(?P<plain>/(?:[^\s/]+/)+)(?=[^\s/])""",
    re.VERBOSE,
)
# These hold users' and models' texts, in which a path is content, or nothing that is shown.
_VERBATIM_KEYS = {
    *("prompt_sets", "record_sets", "outputs", "untimed_outputs", "disagreements"),
    *("samples", "meaning"),
}
_USER_KEYED = ("config", "models", "datasets")  # where a key may be any name, those above too


def _map_strings(
    value: Any, convert: Callable[[str], str], verbatim_keys: Container[str] = _VERBATIM_KEYS
) -> Any:
    if isinstance(value, str):
        return convert(value)
    if isinstance(value, list):
        return [_map_strings(item, convert, verbatim_keys) for item in value]
    if isinstance(value, dict):
        return value | {
            key: _map_strings(item, convert, () if key in _USER_KEYED else verbatim_keys)
            for key, item in value.items()
            if isinstance(item, (str, list, dict)) and key not in verbatim_keys
        }
    return value


def shorten_paths(document: Document) -> Document:
    """A copy with `…/name` for each absolute path. Equal names in other directories get `…2/`."""
    directories: dict[str, list[str]] = defaultdict(list)

    def replace_directory(match: re.Match[str]) -> str:
        name = re.split(r"[\s'\"]", match.string[match.end() :], maxsplit=1)[0].rstrip(".,:;)")
        known, directory = directories[name], match["spaced"] or match["plain"]
        if directory not in known:
            known.append(directory)
        index = known.index(directory)
        return f"…{index + 1}/" if index else "…/"

    shortened: Document = _map_strings(
        document, lambda text: _PATH.sub(replace_directory, text) if "/" in text else text
    )
    return shortened


def remove_texts(document: Document) -> Document:
    """A copy whose page has no prompts, references, outputs, error messages or config."""
    redacted = copy.deepcopy(redact_document(document))
    redacted["prompt_sets"], redacted["config"] = {}, {}
    for cell in redacted["cells"]:
        cell["reason"] = cell["reason"] and "The reason is left out, since it may quote a prompt."
    return redacted
