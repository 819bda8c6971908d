"""The `gensweep` command."""

import argparse
import importlib
import os
import signal
import sys
from importlib import metadata

from gensweep.core.errors import UserError
from gensweep.core.formatting import escape_controls

COMMANDS = {  # each is a module here, imported only when it is run
    "init": "write a commented config for a model and this machine",
    "run": "run the sweep in a config, reusing what is cached",
    "quick": "time one model on a few prompts, with no config",
    "tune": "search for the fastest variant that passes the gate, with no config",
    "ship": "write a directory that runs the winner without gensweep",
    "merge": "put several machines' results in one table and report",
    "report": "write the HTML report of results, optionally without texts",
    "compare": "compare two sweeps' results, or gate on a regression",
    "baseline": "write results without texts or paths, to commit for `compare`",
    "install": "build engines' environments ahead, for offline machines",
    "clean": "show what the cache holds, and free unused artifacts",
}


def main() -> int:
    """Run the command that the arguments name."""
    parser = argparse.ArgumentParser(
        prog="gensweep",
        description="Find the fastest way to generate text without hurting the output.",
        epilog="Start with `gensweep init --model HuggingFaceTB/SmolLM2-135M-Instruct`.",
    )
    parser.add_argument(
        "--version", action="version", version=f"gensweep {metadata.version('gensweep')}"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
    arguments = sys.argv[1:]
    if not arguments or arguments[0] not in COMMANDS:
        parser.parse_args(arguments[:1])  # exits, with the help, the version or an error
    module = importlib.import_module(f"gensweep.cli.{arguments[0]}")
    module.add_arguments(commands.choices[arguments[0]])
    if arguments[0] == "run":
        arguments[1:] = module.move_config_first(arguments[1:])
    args, rest = parser.parse_known_args(arguments)
    if rest and args.command != "run":
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(rest)}")
    args.snakemake_options = rest
    try:
        return int(module.run_command(args))
    except UserError as error:
        print(escape_controls(f"error: {error}"), file=sys.stderr)
        return 2
    except BrokenPipeError:  # as in `gensweep compare A B | head`
        os._exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        return 130
