"""Results that are safe to commit: digests stand in for users' texts and absolute paths."""

import copy
import re
from typing import Any

from gensweep.analysis.document import Document
from gensweep.store.cache import compute_digest

PATH_IN_TEXT = re.compile(r"(?<![\w.:/])/[^\s/]+/.*")  # to the end, since a path may have spaces

# Where an engine's or a server's error message, which may quote a prompt, follows a reason.
QUOTED_ERROR = re.compile(r"(?<=requests failed) \(.*|(?<=not measured): .*", re.DOTALL)


def digest_text(text: object) -> str:
    """What stands in for `text`."""
    return f"digest:{compute_digest(text)}"


def redact_document(document: Document) -> Document:
    """A copy that `compare` reads as it would the original."""
    if document.get("redacted"):
        return document
    redacted = copy.deepcopy(document)
    redacted["redacted"], redacted["config"] = True, {"digest": digest_text(document["config"])}
    redacted.pop("record_sets", None)
    for detail in redacted["details"]:
        detail.pop("record_set", None)
        detail.pop("untimed_outputs", None)
    for choice in redacted.get("choices", []):
        choice["disagreements"] = []
    for run in redacted.get("runs", {}).values():
        run["config"] = {"digest": digest_text(run["config"])}
    prompts = [prompt for prompts in redacted["prompt_sets"].values() for prompt in prompts]
    outputs = [output for detail in redacted["details"] for output in detail.get("outputs", [])]
    holders: list[Any] = [*prompts, *outputs, *redacted["answers"], *redacted["cells"]]
    for holder in holders:
        for key in ("text", "user_text", "reference", "source_output", "snippet", "reason"):
            if holder.get(key) is not None:
                holder[key] = digest_text(holder[key])
    for cell in redacted["cells"]:
        cell["why_not"] = cell["why_not"] if cell["status"] == "ok" else cell["status"]
    if errors := redacted["samples"].get("error"):
        redacted["samples"]["error"] = [error and digest_text(error) for error in errors]
    result: Document = _redact_strings(redacted)
    return result


def _redact_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {_redact_strings(key): _redact_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redact_strings, value))
    if isinstance(value, str):
        return PATH_IN_TEXT.sub(lambda path: digest_text(path[0]), QUOTED_ERROR.sub("", value))
    return value
