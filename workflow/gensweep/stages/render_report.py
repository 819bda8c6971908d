"""Turn results.json into the HTML report and its Markdown summary."""

from gensweep.analysis.document import read_document
from gensweep.report.html import render_html
from gensweep.report.markdown import render_markdown
from gensweep.specs.job import Job, Manifest
from gensweep.specs.stages import ReportSpec
from gensweep.store.cache import write_atomically


def render_report(spec: ReportSpec, job: Job) -> Manifest:
    """Write report.html and summary.md."""
    document = read_document(spec.directory)
    sizes = {}
    for name, render in (("report.html", render_html), ("summary.md", render_markdown)):
        content = render(document).encode()
        write_atomically(spec.directory / name, content)
        sizes[spec.directory / name] = len(content)
    return Manifest(files=sizes)
