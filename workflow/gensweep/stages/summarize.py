"""Show the ranked table, and set the sweep's exit status."""

from gensweep.analysis.document import read_document
from gensweep.core.errors import UserError
from gensweep.report.terminal import print_summary
from gensweep.specs.job import Job
from gensweep.specs.stages import ReportSpec


def summarize(spec: ReportSpec, job: Job) -> None:
    """Fails if a cell failed or none is `ok`. It runs last, so that failing blocks nothing."""
    document = read_document(spec.directory)
    print_summary(document, spec.directory, job.terminal)
    statuses = [cell["status"] for cell in document["cells"]]
    if failed := statuses.count("failed"):
        raise UserError(
            f"{failed} of {len(statuses)} cells failed. The next run retries only those."
        )
    if "ok" not in statuses:
        raise UserError("no cell could run. The reasons are above.")
