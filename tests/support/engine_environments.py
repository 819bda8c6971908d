"""Lets tests call engines that have an environment of their own."""

import functools
import sys
from pathlib import Path

from gensweep.runtime.builder import build_environment
from gensweep.runtime.selector import EnvironmentRequest, EnvironmentSelector


@functools.cache
def get_environment(engine, for_export=False):
    """The environment that a sweep would use, built if necessary."""
    selector, request = EnvironmentSelector(), EnvironmentRequest((engine,))
    environment = selector.select_for_export(request) if for_export else selector.select(request)
    if environment.is_managed:
        build_environment(selector.builds[environment], print)
    return environment


def get_site_packages(engine):
    """The site-packages directories to add to this interpreter's, for `engine` to import."""
    environment = get_environment(engine)
    if not environment.is_managed:
        return []
    return [str(path) for path in Path(environment.python).parents[1].glob("lib/*/site-packages")]


def make_importable(engine):
    """Append the engine's libraries to sys.path. This interpreter's own take precedence."""
    get_environment(engine, for_export=True)  # before the libraries look installed
    sys.path += [path for path in get_site_packages(engine) if path not in sys.path]
