"""The planned jobs, and the small files through which Snakemake sees them.

A job's id is a digest of its spec, so a changed job is a new file and timestamps decide nothing.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from gensweep.core.gpu import get_gpu_index
from gensweep.plan.fingerprints import fingerprints_by_root
from gensweep.plan.options import EVERY_RULE
from gensweep.specs.job import Manifest, planned_wirings
from gensweep.store.cache import compute_digest, is_reusable, make_slug, read_json, write_atomically
from gensweep.store.fingerprint import FileFingerprint

JOBS_ROOT = Path("results", ".jobs")
GPU_OVERHEAD_MB = 2000  # a CUDA context, its libraries and a few activations


def get_jobs_directory(sweep_name: str) -> Path:
    """Where a sweep's job files lie. It holds nothing that Snakemake reads as a pattern."""
    return JOBS_ROOT / f"{make_slug(sweep_name)}-{compute_digest(sweep_name)[:6]}"


@dataclass(frozen=True)
class ResourceRequest:
    """What a job needs of a machine. The rules turn it into resources."""

    mem_mb: int = 2000
    minutes: int = 30
    gpus: int = 0
    gpu_index: int | None = None  # on one machine: the N of `cuda:N`; None with a GPU is all
    gpu_mem_mb: int | None = None  # None with a GPU is the whole card

    def with_gpu(self, device: str, weights_mb: float | None = None) -> "ResourceRequest":
        """These needs on `device`. With `weights_mb`, other jobs may share the card."""
        index = get_gpu_index(device)
        if index is None:
            return self
        memory_mb = None if weights_mb is None else GPU_OVERHEAD_MB + int(1.5 * weights_mb)
        return replace(self, gpus=1, gpu_index=index, gpu_mem_mb=memory_mb)


@dataclass(eq=False)
class PlannedJob:
    """A job. Where its `entries` are not known in advance, its manifest names its products."""

    stage: str
    id: str
    spec: bytes
    inputs: list["PlannedJob"]
    entries: list[Path] | None
    needs: ResourceRequest
    pending: bool = True
    is_forced: bool = False

    def list_ancestors(self) -> list["PlannedJob"]:
        """This job, and all that it depends on."""
        return [self, *(one for upstream in self.inputs for one in upstream.list_ancestors())]


@dataclass
class Graph:
    """Jobs in an order in which they could run."""

    directory: Path
    jobs: dict[tuple[str, str], PlannedJob] = field(default_factory=dict)

    def add(
        self,
        stage: str,
        name: str,
        spec: object,
        inputs: Iterable[PlannedJob | None] = (),
        entries: list[Path] | None = None,
        needs: ResourceRequest | None = None,
    ) -> PlannedJob:
        """The job with this spec, added if it is new."""
        text = to_json(spec)
        upstream = sorted(set(filter(None, inputs)), key=lambda job: (job.stage, job.id))
        key = compute_digest(hashlib.sha256(text).hexdigest(), [job.id for job in upstream])
        job = PlannedJob(
            stage,
            f"{make_slug(name)}-{key[:10]}",
            text,
            upstream,
            entries,
            needs or ResourceRequest(),
        )
        return self.jobs.setdefault((stage, job.id), job)

    def get_manifest(self, job: PlannedJob) -> Path:
        """The job's output."""
        return self.directory / job.stage / f"{job.id}.done"

    def mark_pending(self, forced: frozenset[str]) -> None:
        """Find the jobs that must run: those that --forcerun reaches, and those not cached."""
        for job in self.jobs.values():
            job.is_forced = self.matches(job, forced)
            job.is_forced |= any(upstream.is_forced for upstream in job.inputs)
            job.pending = job.is_forced or not self._is_done(job)

    def matches(self, job: PlannedJob, names: frozenset[str]) -> bool:
        """Whether `names`, as --forcerun takes them, include the job's rule or its output."""
        return not names.isdisjoint((EVERY_RULE, job.stage, str(self.get_manifest(job))))

    def write(self) -> None:
        """Write each job's files, so that its manifest exists exactly if its work is cached."""
        used = set()
        for job in self.jobs.values():
            manifest = self.get_manifest(job)
            wiring = to_json(self._build_wiring(job, job.inputs))
            for suffix, content in ((".spec", job.spec), (".wiring", wiring)):
                file = manifest.with_suffix(suffix)
                if not file.exists() or file.read_bytes() != content:
                    write_atomically(file, content)
                used |= {file, manifest}
            if job.pending:
                manifest.unlink(missing_ok=True)
            elif not manifest.exists():
                write_atomically(manifest, to_json(Manifest()))
        for file in set(self.directory.glob("*/*.*")) - used:
            if file.suffix in (".spec", ".wiring", ".done"):
                file.unlink(missing_ok=True)

    def publish_in_memory(self) -> None:
        """Show Snakemake the same pending jobs as `write` would, and change no file.

        An outdated manifest is avoided by another name. A cached job without one is left out.
        """
        visible = set()
        for job in self.jobs.values():
            has_manifest = self.get_manifest(job).exists()
            if job.pending and has_manifest and not job.is_forced:
                job.id += ".outdated"
            if job.pending or has_manifest:
                visible.add(job)
                inputs = [upstream for upstream in job.inputs if upstream in visible]
                planned_wirings[self.get_manifest(job)] = self._build_wiring(job, inputs)

    def _build_wiring(self, job: PlannedJob, inputs: list[PlannedJob]) -> dict[str, Any]:
        # A forced timing gets a new attempt. Any other forced job replaces its entries.
        replaces_entries = job.is_forced and job.stage != "measure_speed"
        return {
            "inputs": [str(self.get_manifest(upstream)) for upstream in inputs],
            "entries": job.entries or [],
            "invalidated": self._list_entries(job) if replaces_entries else [],
            "watched": _list_fingerprints(job),
            **vars(job.needs),
        }

    def _list_entries(self, job: PlannedJob) -> list[Path]:
        with suppress(OSError, ValueError):
            return job.entries or read_json(self.get_manifest(job), Manifest).entries
        return []

    def _is_done(self, job: PlannedJob) -> bool:
        if job.entries is not None:
            return all(map(is_reusable, job.entries))
        try:
            manifest = self.get_manifest(job)
            # An environment is a means: deleting or rebuilding one outdates no result.
            inputs = [upstream for upstream in job.inputs if upstream.stage != "build_environment"]
            if any(upstream.pending for upstream in inputs):
                return False
            # Another sweep may have rebuilt an entry that had failed when this job read it.
            entries = (entry for upstream in inputs for entry in upstream.entries or ())
            newest = max(map(os.path.getmtime, entries), default=0)
            return newest <= manifest.stat().st_mtime and read_json(manifest, Manifest).is_intact()
        except (OSError, ValueError):
            return False


def _list_fingerprints(job: PlannedJob) -> list[FileFingerprint]:
    """The user's files that the job may read: those whose path, or `path:Class`, its spec names."""
    if job.stage == "aggregate":  # names them all, and reads none
        return []
    return [
        file
        for path, files in fingerprints_by_root.items()
        if any(to_json(path)[:-1] + end in job.spec for end in (b'"', b":"))
        for _, file in sorted(files.items())
    ]
