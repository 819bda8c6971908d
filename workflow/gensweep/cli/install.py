"""`gensweep install`: build engines' environments ahead of a sweep."""

import argparse
import sys
from pathlib import Path

from gensweep.core.errors import EngineFailure, UserError, suggest_choice
from gensweep.engines import BUILT_IN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument(
        "targets",
        nargs="+",
        metavar="ENGINE",
        help=f"{', '.join(BUILT_IN)}; or a sweep's YAML file, for all that it needs",
    )
    parser.add_argument(
        "--device", default="cpu", choices=["cpu", "cuda", "mps"], help="default: cpu"
    )
    parser.epilog = (
        "A sweep builds what it lacks by itself. Use this for machines that will be offline. "
        "Environments go to the user's cache directory, or to GENSWEEP_ENVIRONMENTS."
    )


def run_command(args: argparse.Namespace) -> int:
    """Build each environment that is missing. The status is 1 if any could not be built."""
    from gensweep.config.load import load_config
    from gensweep.config.variant import ENGINE_SPELLINGS
    from gensweep.plan.sweep import select_sweep_environments
    from gensweep.runtime.builder import build_environment
    from gensweep.runtime.selector import EnvironmentRequest, EnvironmentSelector

    selector = EnvironmentSelector()
    environments = {}
    for target in args.targets:
        engine = ENGINE_SPELLINGS.get(target.lower(), target.lower())
        if engine in BUILT_IN:
            request = EnvironmentRequest((engine,), args.device)
            environments[target] = [selector.select(request), selector.select_for_export(request)]
        elif Path(target).is_file():
            environments[target] = select_sweep_environments(load_config(Path(target)), selector)
        else:
            raise UserError(f"{target!r} is no engine or file. {suggest_choice(target, BUILT_IN)}")
    status = 0
    for target, required in environments.items():
        for environment in dict.fromkeys(required):
            try:
                if environment.failure:
                    raise EngineFailure(environment.failure)
                if build := selector.builds.get(environment):
                    build_environment(build, lambda line: print(line, file=sys.stderr, flush=True))
                print(f"{target}: ready in {environment.python or sys.executable}")
            except EngineFailure as error:
                print(f"error: {error}", file=sys.stderr)
                status = 1
    return status
