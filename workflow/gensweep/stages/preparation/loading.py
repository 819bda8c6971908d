"""Loading through transformers. Importing this module does not import it."""

from pathlib import Path
from typing import Any

from gensweep.core.errors import UserError
from gensweep.engines.base import ModelInfo
from gensweep.engines.library_errors import shorten_message


def get_auto_class(info: ModelInfo) -> Any:
    """The transformers class that loads the model."""
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM if info.encoder_decoder else AutoModelForCausalLM


def load_tokenizer(directory: Path, info: ModelInfo) -> Any:
    """The tokenizer in a transformers directory."""
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(directory, trust_remote_code=info.trust_remote_code)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"{directory} has no tokenizer that loads: {shorten_message(error)} "
            "Add its tokenizer files or, if it ships code, set `trust_remote_code: true`."
        ) from None
