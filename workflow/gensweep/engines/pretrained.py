"""Loading a transformers directory strictly. Every export environment has what this imports."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models

from gensweep.core.errors import UserError
from gensweep.engines.base import ModelInfo


def get_auto_class(info: ModelInfo) -> Any:
    """The transformers class that builds the model with its output layer."""
    if info.encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def load_pretrained(path: Path, info: ModelInfo, dtype: Any, attention: str | None = None) -> Any:
    """The model, on the CPU. transformers itself only warns of a weight that does not match."""
    if not info.allow_pickle and not any(path.glob("*.safetensors")):
        raise UserError(
            f"{path} holds no .safetensors weights. If it holds pickled ones that you trust, "
            "set allow_pickle: true on the model."
        )
    try:
        model, report = get_auto_class(info).from_pretrained(
            path,
            dtype=dtype,
            use_safetensors=None if info.allow_pickle else True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below
            trust_remote_code=info.trust_remote_code,
            attn_implementation=attention,
        )
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise UserError(
            f"{path} needs the code that it ships. If you trust it, set trust_remote_code: true "
            "on the model."
        ) from None
    for kind in ("missing", "unexpected", "mismatched"):
        if names := sorted(map(str, report[f"{kind}_keys"])):
            raise UserError(
                f"{path} does not fit its config.json: {len(names)} {kind} weights, such as "
                f"{names[0]}. Save the whole model again with save_pretrained."
            )
    return model.eval()


def create_id_tokenizer(info: ModelInfo) -> Any:
    """A tokenizer in which each token is its own id in decimal, for exporters that require one."""
    vocabulary = {str(token): token for token in range(info.vocab_size)}
    pad, eos = str(info.pad_id), str((*info.eos_ids, info.pad_id)[0])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, pad)),
        bos_token=pad,
        pad_token=pad,
        unk_token=pad,
        eos_token=eos,
    )
