"""What differs between the machines, libraries and models of two sweeps."""

from gensweep.analysis.compare.findings import Difference
from gensweep.analysis.document import Document


def list_differences(old: Document, new: Document) -> list[Difference]:
    before, after = _list_properties(old), _list_properties(new)
    if "packages" in old and "packages" in new:  # results of the first release have neither
        before, after = _list_contents(old) | before, _list_contents(new) | after
    return [
        Difference(subject, before.get(subject), after.get(subject))
        for subject in before | after
        if before.get(subject) != after.get(subject)
    ]


def _list_contents(document: Document) -> dict[str, object]:
    digests = {
        f"{part} of {model['source']}": model.get(f"{part}_digest")
        for model in document["models"].values()
        for part in ("weights", "adapter")
    }
    return {**document["packages"], **digests}


def _list_properties(document: Document) -> dict[str, object]:
    """Models go by their source, since their names in the config may change."""
    found: dict[str, list[object]] = {}
    entries = [
        *((f"machine {key}", m[key]) for m in document["machines"] for key in m),
        ("gensweep", document["gensweep"]),
        *document["versions"].items(),
        *((f"revision of {m['source']}", m.get("revision")) for m in document["models"].values()),
    ]
    for subject, value in entries:
        if value not in found.setdefault(subject, []):
            found[subject].append(value)
    return {
        key: sorted(values, key=str) if values[1:] else values[0] for key, values in found.items()
    }
