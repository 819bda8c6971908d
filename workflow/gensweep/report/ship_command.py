"""The `gensweep ship` command that the reports show for a cell."""

import shlex
from typing import Any

from gensweep.analysis.document import Document


def format_ship_command(document: Document, cell: dict[str, Any]) -> str:
    """For merged results, the command for the machine that ran `cell`, which has its artifact."""
    cell_id, _, run = cell["cell_id"].partition("@")
    name = document["runs"][run]["name"] if run else document["name"]
    directory = f"shipped-{cell_id}"
    return shlex.join(["gensweep", "ship", f"results/{name}", "--cell", cell_id, "-o", directory])
