"""Resolving a model and running its download and preparation jobs in the test's process."""

import json
from types import SimpleNamespace

from pydantic import TypeAdapter

from gensweep.config.model import Model
from gensweep.plan.fingerprints import FileDigests
from gensweep.plan.graph import Graph
from gensweep.plan.models import ModelResolver
from gensweep.specs.inputs import DownloadSpec, PreparationSpec
from gensweep.stages.download_model import download_model
from gensweep.stages.prepare_model import prepare_model

STAGES = {
    "download_model": (download_model, TypeAdapter(DownloadSpec)),
    "prepare_model": (prepare_model, TypeAdapter(PreparationSpec)),
}


def resolve_model(directory, source, run_jobs=True, **settings):
    """The model's `Source`, with its cache under `directory`."""
    cache_dir, graph = directory / "cache", Graph(directory / "jobs")
    model = Model.model_validate(
        json.loads(json.dumps({"source": source, **settings}, default=str))
    )
    resolved = ModelResolver(graph, cache_dir, FileDigests(cache_dir), False).resolve(model)
    for job in graph.jobs.values() if run_jobs else ():
        stage, spec_type = STAGES[job.stage]
        stage(spec_type.validate_json(job.spec), SimpleNamespace(print_status=print, threads=2))
    return resolved


def update_json(file, **changes):
    """Set keys of a JSON file, which need not exist."""
    file.write_text(json.dumps((json.loads(file.read_bytes()) if file.exists() else {}) | changes))


def load_model(directory):
    """The model as transformers loads it. No weight may be missing or left over."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    is_seq2seq = AutoConfig.from_pretrained(directory).is_encoder_decoder
    auto_class = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    model, report = auto_class.from_pretrained(directory, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def compute_logits(model, token_ids=(5, 6, 7, 8)):
    import torch

    ids = torch.tensor([token_ids])
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=ids, **decoder).logits
