"""`--require-answer`, which runs in Snakemake's main process: a job cannot set its exit status."""

import os
import sys
from pathlib import Path

from gensweep.core.formatting import escape_controls

REQUIRE_ANSWER_VARIABLE = "GENSWEEP_REQUIRE_ANSWER"
NO_ANSWER_STATUS = 3


def exit_unless_answered(target: Path) -> None:
    """Exit with 3 if the variable is 1 and a workload point has no eligible cell.

    `target` is the sweep's last output. Planning removes aggregate's manifest unless the results
    are current, so those of an earlier config are never judged.
    """
    if os.environ.get(REQUIRE_ANSWER_VARIABLE, "0") in ("", "0"):
        return
    from gensweep.analysis.document import read_document
    from gensweep.specs.job import Manifest
    from gensweep.store.cache import read_json

    for manifest in target.parents[1].glob("aggregate/*.done"):
        directory = next(iter(read_json(manifest, Manifest).files)).parent
        unanswered = [one for one in read_document(directory)["choices"] if not one["candidates"]]
        for choice in unanswered:
            message = f"error: --require-answer: {choice['workload']}: {choice['sentence']}"
            print(escape_controls(message), file=sys.stderr, flush=True)
        if unanswered:
            os._exit(NO_ANSWER_STATUS)  # Snakemake would turn SystemExit into a status of 1
