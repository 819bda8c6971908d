"""Running jobs in the conda environment of envs/gensweep.yaml."""

import os
from contextlib import suppress
from pathlib import Path

from packaging.requirements import Requirement

from gensweep.core.errors import UserError
from gensweep.core.paths import PACKAGE
from gensweep.engines import BUILT_IN
from gensweep.plan.graph import JOBS_ROOT
from gensweep.runtime.installer import read_pins
from gensweep.runtime.interpreter import get_installed_version
from gensweep.runtime.requirements import read_requirements

# Holds gensweep alone. The package's own parent may be a site-packages, which would hide conda's.
IMPORT_DIRECTORY = JOBS_ROOT / ".python"


def prepare_conda_jobs(lock: Path) -> None:
    """Let the post-deploy script find `lock`, and the jobs this very copy of gensweep."""
    check_versions(lock)
    os.environ["GENSWEEP_REQUIREMENTS"] = str(lock)
    os.environ["GENSWEEP_IMPORT_PATH"] = str(IMPORT_DIRECTORY.resolve())
    link = IMPORT_DIRECTORY / PACKAGE.name
    link.parent.mkdir(parents=True, exist_ok=True)
    if link.resolve() != PACKAGE.resolve():
        link.unlink(missing_ok=True)
        with suppress(FileExistsError):  # another sweep has just made it
            link.symlink_to(PACKAGE)


def check_versions(lock: Path) -> None:
    """Planning records the versions that it sees, so those must be the ones that jobs get."""
    recorded = read_requirements(*BUILT_IN)
    for pin in map(Requirement, read_pins(lock)):
        installed = get_installed_version(pin.name) if pin.name in recorded else None
        if installed and installed not in pin.specifier:
            raise UserError(
                f"with --sdm conda, jobs run {pin.name}{pin.specifier}, but the results would "
                f"name {installed}, which is installed here. Run `pip install "
                f"{pin.name}{pin.specifier}`, or leave --sdm out."
            )
