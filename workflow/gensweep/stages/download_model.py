"""Fetch a pinned model into the user's Hub cache, and link its files from ours."""

from pathlib import Path

from gensweep.specs.inputs import DownloadSpec
from gensweep.specs.job import Job
from gensweep.store.cache import build_entry
from gensweep.store.hub import download_intact_file, read_pin


def download_model(spec: DownloadSpec, job: Job) -> None:
    """Store links to the needed files. One that the Hub cache holds costs no request."""
    pin = read_pin(spec.repo, spec.commit, spec.entry.parents[1])
    sizes = pin.sizes if pin else {}

    def link_files(directory: Path) -> dict[str, str]:
        job.print_status(f"Fetching {spec.repo} at {spec.commit[:8]}")
        for name in spec.files:
            file = download_intact_file(spec.repo, spec.commit, name, sizes.get(name))
            link = directory / "model" / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
        return {"repo": spec.repo, "commit": spec.commit}

    build_entry(spec.entry, link_files)
