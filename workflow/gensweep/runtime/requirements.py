"""The requirement sets in envs/: NAME.in has suitable versions, and NAME.lock tested ones."""

from collections.abc import Iterable
from functools import cache

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from gensweep.core.paths import PIPELINE
from gensweep.runtime.installer import read_pins

ENVS = PIPELINE / "envs"
INCLUDE_PREFIX = "-r "


def get_locked_python_version() -> str:
    """The Python version, such as 3.14, for which every engine has a build."""
    return (PIPELINE / ".python-version").read_text().strip()


def find_requirement_set(engine: str, purpose: str) -> str:
    """The name of `engine`'s set for `purpose`: "export", or a kind of device."""
    return f"{engine}-{purpose}" if (ENVS / f"{engine}-{purpose}.in").exists() else engine


@cache
def read_requirements(*set_names: str) -> dict[str, Requirement]:
    """The requirements of these sets and of those that they include, by normalized name."""
    requirements: dict[str, Requirement] = {}
    for line in (line for name in set_names for line in read_pins(ENVS / f"{name}.in")):
        if line.startswith(INCLUDE_PREFIX):
            requirements |= read_requirements(line.removeprefix(INCLUDE_PREFIX).removesuffix(".in"))
        else:
            requirements[get_package_name(line)] = Requirement(line)
    return requirements


def remove_included_sets(set_names: Iterable[str]) -> tuple[str, ...]:
    """`set_names` without those whose requirements another of them contains."""
    packages = {name: read_requirements(name).keys() for name in sorted(set_names)}
    return tuple(n for n in packages if not any(packages[n] < other for other in packages.values()))


@cache
def merge_locks(*set_names: str) -> list[str]:
    """One lock for these sets. Their locks differ only by upper bounds, so the older pin wins."""
    pins = [pin for name in set_names for pin in read_pins(ENVS / f"{name}.lock")]
    oldest: dict[str, Version] = {}
    for pin in pins:
        name, version = get_package_name(pin), Version(get_pinned_version(pin))
        oldest[name] = min(version, oldest.get(name, version))
    kept = {p for p in pins if Version(get_pinned_version(p)) == oldest[get_package_name(p)]}
    return sorted(kept)


@cache
def get_package_name(requirement: str) -> str:
    """The normalized name in a PEP 508 requirement."""
    return canonicalize_name(Requirement(requirement).name)


def get_pinned_version(pin: str) -> str:
    """The version in a lock's line, or its URL."""
    requirement = Requirement(pin)
    return requirement.url or next(iter(requirement.specifier)).version
