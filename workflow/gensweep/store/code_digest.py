"""Digests of the source that shapes a result, found by following its imports."""

import ast
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from gensweep.core.paths import PACKAGE
from gensweep.store.cache import compute_digest
from gensweep.store.fingerprint import compute_sha256

WORKER = "worker.main"  # started by name, as the engines are, so no import reaches it


@cache
def digest_modules(*names: str) -> str:
    """The digest of these modules of gensweep, of all that they import, and of their data."""
    return digest_files(list_module_files(*names))


def list_module_files(*names: str, package: Path = PACKAGE) -> set[Path]:
    """The files behind `digest_modules`. A name that is no module raises."""
    roots = [package.joinpath(*name.split(".")).with_suffix(".py") for name in names]
    roots += [root.with_name("__init__.py") for root in roots]
    sources = find_imported_files(roots, package.parent)
    return sources.union(*map(_list_data_files, sources))


def digest_files(files: Iterable[Path]) -> str:
    """The digest of these files' contents."""
    return compute_digest([_digest_file(file) for file in sorted(files)])


def find_imported_files(roots: Iterable[Path], search_directory: Path) -> set[Path]:
    """`roots`, and every file under `search_directory` that importing or calling them imports."""
    queue = list(roots)
    found = set(queue)
    for file in queue:
        imported = _list_imports(file, search_directory) - found
        queue += imported
        found |= imported
    return found


def list_imported_packages(files: Iterable[Path]) -> set[str]:
    """The top-level name in every absolute import of `files`."""
    names = set()
    for node in (node for file in files for node in _read_statements(file)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module or "")
    return {name.partition(".")[0] for name in names}


_digest_file = cache(compute_sha256)  # planning asks for most files once per stage


@cache
def _list_imports(file: Path, search_directory: Path) -> frozenset[Path]:
    candidates = set()
    for node in _read_statements(file):
        if isinstance(node, ast.Import):
            directory, names = search_directory, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            directory = file.parents[node.level - 1] if node.level else search_directory
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            path = directory
            for part in filter(None, name.split(".")):
                path /= part
                candidates |= {path.with_suffix(".py"), path / "__init__.py"}
                if not path.is_dir():
                    break
    return frozenset(filter(Path.is_file, candidates))


def _read_statements(file: Path) -> Iterator[ast.AST]:
    try:
        return _walk_statements(ast.parse(file.read_bytes()).body)
    except SyntaxError:  # a plug-in's, which its own process will report
        return iter(())


def _walk_statements(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every statement that can run, at any depth."""
    for node in statements:
        yield node
        is_typing_only = (
            isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"
        )
        for name in ("body", "orelse", "finalbody", "handlers", "cases")[is_typing_only:]:
            yield from _walk_statements(getattr(node, name, ()))


@cache
def _list_data_files(source: Path) -> frozenset[Path]:
    """The files of each data directory beside `source` that it names in a string."""
    text = source.read_text(encoding="utf-8")
    named = (one for one in _list_data_directories(source.parent) if f'"{one.name}"' in text)
    return frozenset(file for one in named for file in one.rglob("*") if file.is_file())


@cache
def _list_data_directories(package: Path) -> list[Path]:
    if package == PACKAGE:  # its one is the pipeline, which shapes no result
        return []
    return [one for one in package.glob("[!_]*/") if not (one / "__init__.py").exists()]
