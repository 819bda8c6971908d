"""`gensweep run`: start Snakemake on the pipeline, from any directory."""

import argparse
import os
from pathlib import Path

from gensweep.launch.command import build_snakemake_command
from gensweep.stages.require_answer import REQUIRE_ANSWER_VARIABLE

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
FILE_OPTIONS = ("--profile", "--workflow-profile", "--configfile", "--report")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument("config", type=Path, help="the sweep's YAML file")
    parser.add_argument(
        "--fresh", action="store_true", help="time and confirm everything again; keep the artifacts"
    )
    parser.add_argument(
        "--refresh",
        action="store_true",
        help="look again for each model's latest commit, and for `packages`",
    )
    parser.add_argument(
        "--require-answer",
        action="store_true",
        help="exit with 3 if some workload has no cell that meets its gate and limits",
    )
    parser.epilog = (
        "Other options go to Snakemake: -n shows what would run, and "
        "--profile DIR runs on a cluster. Results go to results/<name>/. The exit status is 0 if "
        "no cell failed and one is ok, 2 for a bad config, 3 as --require-answer says, "
        "and otherwise 1."
    )


def move_config_first(arguments: list[str]) -> list[str]:
    """Only Snakemake knows how many values its options take, so the config is found by its name."""
    candidates = [
        index
        for index, argument in enumerate(arguments)
        if not argument.startswith("-") and (not index or arguments[index - 1] not in FILE_OPTIONS)
    ]
    named = [i for i in candidates if not i or arguments[i].lower().endswith(CONFIG_SUFFIXES)]
    index = (named or [i for i in candidates if Path(arguments[i]).is_file()] or [0])[0]
    return [*arguments[index : index + 1], *arguments[:index], *arguments[index + 1 :]]


def run_command(args: argparse.Namespace) -> int:
    """Become Snakemake, so that signals and the exit status are its own."""
    command, environment = build_snakemake_command(
        args.config, args.snakemake_options, args.fresh, args.refresh
    )
    if args.require_answer:
        environment[REQUIRE_ANSWER_VARIABLE] = "1"
    os.execve(command[0], command, environment)
