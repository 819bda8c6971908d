"""What an adapter changes beside the weights: the tokenizer, its template and the end tokens."""

from dataclasses import dataclass
from itertools import chain

from gensweep.core.errors import UserError
from gensweep.core.model_files import ADAPTER_CONFIG, filter_files
from gensweep.core.tokenizer_files import (
    PARSED_FILES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    find_end_token_ids,
)
from gensweep.engines.model_info import convert_to_ids
from gensweep.plan.checkpoints import Repository

# These add virtual tokens, or depend on the input, so no weight matrix equals them.
UNMERGEABLE_TYPES = (
    *("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "PREFIX_TUNING"),
    *("ADAPTION_PROMPT", "CPT", "CARTRIDGE", "POLY", "XLORA"),
)


@dataclass(frozen=True)
class AdapterEffects:
    """The tokenizer of the merged model."""

    tokenizer_files: dict[str, bool]  # True for the adapter's file, False for the base model's
    end_token_ids: list[int]
    min_vocab_size: int  # that holds each token whose embedding it trains


def inspect_adapter(base: Repository, adapter: Repository) -> AdapterEffects:
    """The adapter's tokenizer if it has a vocabulary; else its files over the base model's."""
    config = adapter.read_json(ADAPTER_CONFIG)
    if (peft_type := config.get("peft_type")) in UNMERGEABLE_TYPES:
        raise UserError(
            f"{adapter.source} has peft_type {peft_type}, which cannot be merged into the weights. "
            "Name an adapter that changes weights, such as LoRA, or remove `adapter`."
        )
    own = filter_files(adapter.pin.files, *TOKENIZER_FILES)
    inherited = filter_files(base.pin.files, *TOKENIZER_FILES)
    if filter_files(own, *VOCABULARY_FILES):
        inherited = []
    elif adapter.read_json("tokenizer_config.json").get("chat_template"):
        overriding = filter_files(inherited, *TEMPLATE_FILES)  # a file would take precedence
        inherited = [name for name in inherited if name not in overriding]
    files = dict.fromkeys(inherited, False) | dict.fromkeys(own, True)
    parsed = {
        name: (adapter if files[name] else base).get_path(name)
        for name in filter_files(files, *PARSED_FILES)
    }
    declared = convert_to_ids(adapter.read_json("generation_config.json").get("eos_token_id"))
    trained = config.get("trainable_token_indices") or config.get("token_indices") or []
    trained_ids = chain(*trained.values()) if isinstance(trained, dict) else trained
    end_token_ids = [*declared, *find_end_token_ids(parsed)]
    return AdapterEffects(files, end_token_ids, max(trained_ids, default=-1) + 1)
