"""Writing a GGUF file with llama.cpp's own converter and quantizer."""

import ctypes
import json
import logging
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import llama_cpp

from gensweep.core.errors import Unsupported, UserError
from gensweep.engines.base import ModelInfo, Setup
from gensweep.engines.llamacpp.converter import fetch_converter_directory
from gensweep.engines.llamacpp.runtime import describe_failure

UNQUANTIZED = {"F32": "ALL_F32", "F16": "MOSTLY_F16", "BF16": "MOSTLY_BF16"}
K_QUANT_BLOCK = 256
GPT2_SPLIT = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def write_gguf(source: Path, file: Path, file_type: str, setup: Setup) -> None:
    if file_type in UNQUANTIZED:
        _convert(source, file, UNQUANTIZED[file_type], setup.model)
        return
    sixteen_bit = file.with_suffix(".unquantized")
    width = _convert(source, sixteen_bit, "GUESSED", setup.model)
    if file_type == "4-bit":  # at other widths, Q4_K_M falls back to five and eight bits
        file_type = "Q4_0" if width % K_QUANT_BLOCK else "Q4_K_M"
    _quantize(sixteen_bit, file, file_type, setup.threads)
    sixteen_bit.unlink()


def _convert(source: Path, file: Path, file_type: str, model: ModelInfo) -> int:
    """Do what convert_hf_to_gguf.py does, and return the model's hidden size."""
    directory = fetch_converter_directory()
    sys.path[:0] = [
        str(path) for path in (directory, directory / "gguf-py") if str(path) not in sys.path
    ]
    import conversion
    import gguf
    import torch

    # The converter passes trust_remote_code=True for some tokenizers, whatever the user chose.
    no_remote_code = patch(
        "transformers.dynamic_module_utils.get_class_in_module",
        side_effect=UserError(f"{source} needs its own code. Set trust_remote_code to run it."),
    )
    with torch.inference_mode(), nullcontext() if model.trust_remote_code else no_remote_code:
        hparams = conversion.ModelBase.load_hparams(source, is_mistral_format=False)
        architecture = conversion.get_model_architecture(hparams, conversion.ModelType.TEXT)
        try:
            converter_class = conversion.get_model_class(architecture)
        except NotImplementedError:
            raise Unsupported(f"llama.cpp cannot convert {architecture}") from None
        converter = converter_class(source, gguf.LlamaFileType[file_type], file)
        if model.model_type == "gpt2":
            _adapt_gpt2(converter, model)
        _recognize_gpt2_pre_tokenizer(converter)
        _make_tokenizer_optional(converter, model.vocab_size)
        if model.encoder_decoder and hparams.get("scale_decoder_outputs"):
            _fold_output_scale(converter, hparams["d_model"] ** -0.5)
        converter.write()
    return int(converter.find_hparam(["hidden_size", "n_embd", "d_model"], optional=True) or 0)


def _adapt_gpt2(converter: Any, model: ModelInfo) -> None:
    """The converter needs a key that new checkpoints lack, and stops at old ones' masks."""
    converter.hparams["n_ctx"] = model.context
    for name in list(converter.model_tensors):
        if name.endswith((".attn.bias", ".attn.masked_bias")):
            del converter.model_tensors[name]


def _recognize_gpt2_pre_tokenizer(converter: Any) -> None:
    """The converter knows pre-tokenizers by a hash of one text's ids, so a newly trained vocabulary
    is unknown to it even where text is split exactly as in GPT-2."""
    identify = converter.get_vocab_base_pre

    def identify_or_read(tokenizer: Any) -> Any:
        try:
            return identify(tokenizer)
        except NotImplementedError:
            saved = json.loads(tokenizer.backend_tokenizer.to_str())
            if saved["normalizer"] or not GPT2_SPLIT.items() <= saved["pre_tokenizer"].items():
                raise
            return "gpt-2"

    converter.get_vocab_base_pre = identify_or_read


def _make_tokenizer_optional(converter: Any, vocab_size: int) -> None:
    """Where llama.cpp cannot reproduce the tokenizer, use GGUF's "none" vocabulary.

    Such a file takes token ids and refuses text, so it can never tokenize wrongly.
    """
    set_vocab, writer = converter.set_vocab, converter.gguf_writer

    def set_vocab_or_none() -> None:
        try:
            set_vocab()
        except Exception as error:  # each architecture's tokenizer fails in its own way
            logging.getLogger(__name__).warning("The GGUF file gets no tokenizer: %s", error)
            metadata = writer.kv_data[0]
            for key in [key for key in metadata if key.startswith("tokenizer.")]:
                del metadata[key]
            writer.add_tokenizer_model("none")
            writer.add_vocab_size(vocab_size)

    converter.set_vocab = set_vocab_or_none


def _fold_output_scale(converter: Any, scale: float) -> None:
    """The first T5 scales its last hidden state. llama.cpp does not, so the last norm must."""
    name = "decoder.final_layer_norm.weight"
    read = converter.model_tensors[name]
    converter.model_tensors[name] = lambda: read().float() * scale


def _quantize(source: Path, file: Path, file_type: str, threads: int) -> None:
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{file_type}")
    params.nthread = threads
    if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(params)):
        raise RuntimeError(describe_failure(f"quantize to {file_type}"))
