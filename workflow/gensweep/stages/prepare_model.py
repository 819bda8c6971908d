"""Make the directory that feeds every engine, where the source's own cannot."""

from functools import partial

from gensweep.specs.inputs import MergeSpec, NormalizationSpec, PreparationSpec
from gensweep.specs.job import Job
from gensweep.stages.preparation.normalization import save_normalized_model
from gensweep.store.cache import build_entry


def prepare_model(spec: PreparationSpec, job: Job) -> None:
    """Store the model with its tokenizer. Only merging and random weights import torch."""
    if isinstance(spec, NormalizationSpec):
        build_entry(spec.entry, partial(save_normalized_model, spec))
    elif isinstance(spec, MergeSpec):
        from gensweep.stages.preparation.merging import save_merged_model

        build_entry(spec.entry, partial(save_merged_model, spec, job))
    else:
        from gensweep.stages.preparation.random_weights import save_random_model

        build_entry(spec.entry, partial(save_random_model, spec, job))
