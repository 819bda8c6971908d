"""Where the package and the Snakemake pipeline are installed."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the pipeline inside the package; a checkout has it at its root.
PIPELINE = PACKAGE / "pipeline" if (PACKAGE / "pipeline").is_dir() else PACKAGE.parents[1]
