"""Installing a lock into a virtual environment, with the smallest suitable build of torch.

`python -m gensweep.runtime.installer LOCK` installs into the running interpreter. That is how
`make install` and conda get their libraries, so this module needs only the standard library.
"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from gensweep.core.errors import EngineFailure
from gensweep.runtime.uv import run_uv

PYPI_BACKEND = "pypi"  # on Linux, the CUDA build
# Only torch's CUDA build requires these, so the lock constrains them without requesting them.
CUDA_DEPENDENCY = re.compile(r"cuda-|triton|nvidia-(?!ml-py|\S+-cu12)")


def select_torch_backend(installed_version: str | None) -> str:
    """The torch index to try before PyPI, by uv's name for it.

    An installed torch with a local version, such as 2.16.0+cpu, names its own index.
    """
    if backend := os.environ.get("UV_TORCH_BACKEND") or (installed_version or "").partition("+")[2]:
        return backend
    # A cluster's login node installs for compute nodes, which may have GPUs.
    may_use_gpu = shutil.which("nvidia-smi") or shutil.which("sbatch")
    return "cpu" if sys.platform == "linux" and not may_use_gpu else PYPI_BACKEND


def install_lock(
    python: Path,
    lock: Sequence[str],
    torch_backend: str,
    report_progress: Callable[[str], None],
    options: Sequence[str] = (),
    inherited_descriptors: Sequence[int] = (),
) -> None:
    """Install the pins in `lock` for the interpreter `python`."""
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        files = {
            "constraints": lock,
            "requirements": [pin for pin in lock if not CUDA_DEPENDENCY.match(pin)],
            "torch": [pin for pin in lock if pin.startswith("torch==")],
        }
        for name, pins in files.items():
            (directory / f"{name}.txt").write_text("\n".join(pins))
        command = ["pip", "install", f"--python={python}", *options]
        if files["torch"] and torch_backend != PYPI_BACKEND:
            backend_option = f"--torch-backend={torch_backend}"
            probe = [*command, backend_option, "--dry-run", "--no-deps", "-r", "torch.txt"]
            try:
                run_uv(probe, directory, variables={"UV_HTTP_RETRIES": "0"})
                command.append(backend_option)
            except EngineFailure:
                report_progress(f"torch's {torch_backend} build is unavailable; using PyPI's")
        command += ["-r", "requirements.txt", "-c", "constraints.txt"]
        run_uv(command, directory, report_progress, None, inherited_descriptors)


def read_pins(lock_file: Path) -> list[str]:
    """The lines of a lock, without its comments."""
    lines = map(str.strip, lock_file.read_text(encoding="utf-8").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


if __name__ == "__main__":
    try:
        install_lock(
            Path(sys.executable),
            read_pins(Path(sys.argv[1])),
            select_torch_backend(None),
            print,
            ["--compile-bytecode"],
        )
    except EngineFailure as error:
        sys.exit(f"error: could not install {sys.argv[1]}: {error}.")
