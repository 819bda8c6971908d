"""Building a model from its config alone, with seeded random weights."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.utils._python_dispatch import TorchDispatchMode

from gensweep.core.errors import UserError
from gensweep.core.tokenizer_files import VOCABULARY_FILES
from gensweep.engines.library_errors import shorten_message
from gensweep.specs.inputs import RandomWeightsSpec
from gensweep.specs.job import Job
from gensweep.stages.preparation.loading import get_auto_class, load_tokenizer
from gensweep.stages.preparation.overrides import apply_overrides

SAMPLING_CHUNK = 2**21  # weights that one thread draws at a time


def save_random_model(spec: RandomWeightsSpec, job: Job, directory: Path) -> None:
    """Write the model, with the source's tokenizer or else a byte-level one."""
    job.print_status(f"Drawing random weights for {spec.info.model_type}")
    if any(any(spec.source.glob(pattern)) for pattern in (*VOCABULARY_FILES, "tokenizer*.json")):
        tokenizer = load_tokenizer(spec.source, spec.info)
    else:
        tokenizer = _create_byte_tokenizer()
    with _ParallelSampling(job.threads):
        model = _create_random_model(spec, tokenizer)
    model.save_pretrained(directory / "model")
    tokenizer.save_pretrained(directory / "model")


class _ParallelSampling(TorchDispatchMode):
    """Draws large tensors in chunks, each with a seed of its own. torch would use one thread."""

    def __init__(self, thread_count: int) -> None:
        super().__init__()
        self.pool = ThreadPoolExecutor(thread_count)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        is_draw = operation in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
        if not is_draw or args[0].numel() <= SAMPLING_CHUNK or not args[0].is_contiguous():
            return operation(*args, **(kwargs or {}))
        chunks = args[0].detach().view(-1).split(SAMPLING_CHUNK)
        seeds = torch.randint(2**31, (len(chunks),)).tolist()

        def draw(chunk: torch.Tensor, seed: int) -> None:
            generator = torch.Generator().manual_seed(seed)
            chunk.copy_(operation(torch.empty(len(chunk)), *args[1:], generator=generator))

        list(self.pool.map(draw, chunks, seeds))
        return args[0]


def _create_random_model(spec: RandomWeightsSpec, tokenizer: Any) -> Any:
    trusted = {"trust_remote_code": spec.info.trust_remote_code}
    original = transformers.AutoConfig.from_pretrained(spec.source, **trusted)
    if spec.overrides.get("vocab_size", math.inf) < len(tokenizer):
        raise UserError(
            f"overrides.vocab_size = {spec.overrides['vocab_size']}: the tokenizer has "
            f"{len(tokenizer):,} tokens. Raise it, or name a directory that holds only config.json."
        )
    torch.manual_seed(0)
    try:
        return get_auto_class(spec.info).from_config(
            apply_overrides(original, spec.overrides), **trusted
        )
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise UserError(
            f"{spec.source} rejects overrides {spec.overrides}: {shorten_message(error)}"
        ) from None


def _create_byte_tokenizer() -> Any:
    """For a bare config.json: speed depends on how many tokens there are, not on which."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
