"""Draw a dataset's records."""

from gensweep.data import sampling
from gensweep.specs.job import Job
from gensweep.specs.stages import SamplingSpec
from gensweep.store.cache import build_entry


def sample_dataset(spec: SamplingSpec, job: Job) -> None:
    """Store the sample."""
    build_entry(spec.entry, lambda _: sampling.sample_dataset(spec.dataset))
