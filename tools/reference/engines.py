"""The tables of what each engine offers, from its declarations and the conformance suite."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from gensweep.engines import BUILT_IN, load_engine_class
from gensweep.engines.base import FEATURES, Engine
from tools.reference.table import render_table

SUPPORT_MATRIX = Path(__file__).parents[2] / "tests/conformance/support_matrix.yaml"


def _render_architectures() -> str:
    rows = []
    for name, support in yaml.safe_load(SUPPORT_MATRIX.read_bytes())["architectures"].items():
        answers = dict.fromkeys(BUILT_IN, "yes")
        answers |= dict.fromkeys(support.get("unsupported", ()), "no")
        answers |= dict.fromkeys(support.get("limited", ()), "limited")
        rows.append([name, *answers.values()])
    return render_table(["Architecture", *(f"`{name}`" for name in BUILT_IN)], rows)


def _render_support(engines: Mapping[str, type[Engine]]) -> str:
    classes = engines.values()
    rows = [
        ["devices", *(", ".join(e.devices) for e in classes)],
    ]
    for feature, meaning in FEATURES.items():
        answers = ("yes" if feature in e.features else "no" for e in classes)
        rows.append([f"{meaning} (`{feature}`)", *answers])
    return render_table(["", *(f"`{name}`" for name in engines)], rows)


def _render_details(name: str, engine: type[Engine]) -> Iterator[str]:
    yield f"### {name}"
    aliases: dict[str, list[str]] = {}
    for precision, meaning in engine.precisions.items():
        aliases.setdefault(meaning, []).append(f"`{precision}`")
    yield render_table(["Precision", "Meaning"], ([", ".join(v), k] for k, v in aliases.items()))
    stages = {"export": engine.export_options, "run": engine.run_options}
    options = [
        [f"`{option}`", stage, meaning]
        for stage, declared in stages.items()
        for option, meaning in declared.items()
    ]
    if options:
        yield render_table(["Option", "Applies at", "Meaning"], options)


def render_engine_tables() -> str:
    """Features and architectures side by side, then each engine's precisions and options."""
    engines = {name: load_engine_class(name) for name in BUILT_IN}
    details = [block for name, engine in engines.items() for block in _render_details(name, engine)]
    return "\n\n".join([_render_support(engines), _render_architectures(), *details])
