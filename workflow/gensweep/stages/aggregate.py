"""Derive every row from the planned cells' records, and write the result files."""

from gensweep.analysis.assemble import assemble_document
from gensweep.analysis.confirmed import apply_rounds
from gensweep.analysis.files import write_results
from gensweep.analysis.recommend import recommend_cell
from gensweep.analysis.result import group_results
from gensweep.analysis.survey import Survey
from gensweep.specs.job import FORCED_MARKER, Job, Manifest
from gensweep.specs.stages import SweepSpec
from gensweep.store.cache import read_json


def aggregate(plan: SweepSpec, job: Job) -> Manifest:
    """Write results.csv, samples.csv and results.json."""
    survey = Survey(plan.gate, plan.price_per_hour)
    results = survey.build_results([listing.cell for listing in plan.listings])
    for result, listing in zip(results, plan.listings, strict=True):
        vars(result.row).update(listing.columns)
        if not result.ok:  # a grid's lengths are axes, whether or not the cell ran
            vars(result.row).update({k: listing.point[k] for k in ("prompt_tokens", "new_tokens")})
    confirmations = [m for m in job.inputs if m.parent.name == "confirm_winners"]
    for manifest in confirmations:
        apply_rounds(results, read_json(manifest, Manifest).rounds)
    groups = group_results(results)
    decisions = [recommend_cell(group) for group in groups]
    files = write_results(assemble_document(plan, survey, results, decisions), plan.directory)
    (job.directory / FORCED_MARKER).unlink(missing_ok=True)
    return Manifest(files={file: file.stat().st_size for file in files})
