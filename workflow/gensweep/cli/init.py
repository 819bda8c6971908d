"""`gensweep init`: write a starter config."""

import argparse
import os
import shlex
import shutil
from pathlib import Path

from gensweep.core.errors import UserError
from gensweep.core.paths import PIPELINE

DATASET_FLAGS = {"`field:`": "--field", "`per_line:` to": "--whole-file"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    add = parser.add_argument
    add("--model", action="append", help="a Hub id or a directory; repeat it for several")
    add(
        "--prompts", type=Path, metavar="FILE", help="your prompts: JSON, JSONL, CSV, Parquet, text"
    )
    add("--field", help="the field that holds the prompt, if the file has several")
    add("--whole-file", action="store_true", help="the file is one prompt, not one per line")
    add("-o", "--output", type=Path, default=Path("sweep.yaml"), help="default: sweep.yaml")
    add("--slurm", action="store_true", help="write a cluster profile to profiles/slurm")
    parser.epilog = "The config suits the models and this machine."


def _check_absent(path: Path, fix: str) -> None:
    if path.exists():
        raise UserError(f"{path} exists already. {fix}")


def _make_relative(path: Path, config: Path) -> str:
    """Relative where it was given so, or lies in the config's directory."""
    directory = config.resolve().parent
    if path.is_absolute() and not path.is_relative_to(directory):
        return str(path)
    return os.path.relpath(path.resolve(), directory)


def _add_flag_hint(message: str) -> str:
    """A prompt file's errors name config keys, and there is no config yet."""
    flags = [flag for key, flag in DATASET_FLAGS.items() if key in message]
    return f"{message} With `gensweep init`, use {flags[0]}." if flags else message


def run_command(args: argparse.Namespace) -> int:
    """Write the files asked for. Nothing is ever overwritten."""
    from gensweep.cli.config_template import build_dataset_settings, render_config

    profile = Path("profiles", "slurm", "config.yaml")
    if not args.model and (args.prompts or not args.slurm):
        raise UserError(
            "name a model, as in `gensweep init --model HuggingFaceTB/SmolLM2-135M-Instruct`."
        )
    if (args.field or args.whole_file) and not args.prompts:
        raise UserError("--field and --whole-file describe a prompt file. Name it with --prompts.")
    if args.slurm:
        _check_absent(profile, "Edit it, or move it away.")
    if args.model:
        _check_absent(args.output, "Choose another name with --output.")
        dataset = args.prompts and build_dataset_settings(args.prompts, args.field, args.whole_file)
        try:
            text = render_config(
                args.model, dataset, lambda path: _make_relative(path, args.output)
            )
        except UserError as error:
            raise UserError(_add_flag_hint(str(error))) from None
        args.output.parent.mkdir(parents=True, exist_ok=True)
        args.output.write_text(text, encoding="utf-8")
        print(f"Wrote {args.output}.")
        if dataset and dataset.get("per_line"):
            print(f"Each line of {args.prompts} is a prompt; --whole-file makes it one.")
    if args.slurm:
        profile.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PIPELINE / profile, profile)
        print(f"Wrote {profile}. Set your partition and account in it.")
    options = f" --profile {profile.parent}" if args.slurm else ""
    print(f"Next: gensweep run {shlex.quote(str(args.output))}{options}")
    return 0
