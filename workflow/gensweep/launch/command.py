"""The Snakemake command that runs a sweep from any directory."""

import os
import sys
from pathlib import Path

from gensweep.core.paths import PIPELINE

CONFIG_VARIABLE = "GENSWEEP_CONFIG"
CORES_OPTIONS = ("-c", "--cores", "-j", "--jobs", "--profile", "--executor", "-e")


def build_snakemake_command(
    config: Path, options: list[str], fresh: bool = False, refresh: bool = False
) -> tuple[list[str], dict[str, str]]:
    """The command and the environment that run the sweep in `config`."""
    options = [*options, *["--config", "refresh=1"] * refresh]
    if fresh:  # a second --forcerun would replace the first
        index = next((i for i, one in enumerate(options) if one in ("-R", "--forcerun")), None)
        if index is None:
            options += ["--forcerun", "measure_speed"]
        else:
            options.insert(index + 1, "measure_speed")
    if not any(option.startswith(CORES_OPTIONS) for option in options):
        options = [*options, "--cores", "all"]
    command = [
        sys.executable,
        "-P",
        "-m",
        "gensweep.launch.snakemake_main",
        f"--snakefile={PIPELINE / 'Snakefile'}",
    ]
    command += [f"--workflow-profile={PIPELINE / 'profiles' / 'default'}", *options]
    # Not --configfile: Snakemake would parse the file first, and its errors name no fix.
    return command, {**os.environ, CONFIG_VARIABLE: str(config)}


def list_config_files(given: list[Path]) -> list[Path]:
    """Inside Snakemake: the config that `gensweep run` named, and those given by --configfile."""
    named = os.environ.get(CONFIG_VARIABLE)
    return [Path(named), *given] if named else given
