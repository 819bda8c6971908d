"""llama.cpp's C interface as objects that free themselves. Logits stay in llama.cpp's buffer."""

from __future__ import annotations

import ctypes
import weakref
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import llama_cpp
import numpy as np

from gensweep.core.errors import UserError

if TYPE_CHECKING:
    from gensweep.core.tokens import Tokens
    from gensweep.engines.base import Logits, Setup

STEP_TOKENS = 2048  # the most that one llama_decode takes: llama.cpp's default n_batch
GGML_LOG_LEVEL_ERROR = 4
BACKENDS = {"cuda": (b"CUDA", b"ROCm"), "mps": (b"Metal", b"MTL")}

_errors: deque[str] = deque(maxlen=4)


def _keep_errors(level: int, text: bytes, _: object) -> None:
    if level == GGML_LOG_LEVEL_ERROR:
        _errors.append(text.decode(errors="replace").strip())


_log_callback = llama_cpp.llama_log_callback(_keep_errors)
llama_cpp.llama_log_set(_log_callback, None)
llama_cpp.llama_backend_init()


def describe_failure(action: str) -> str:
    """A sentence with what llama.cpp last logged, since its functions return only a status."""
    logged = "; ".join(_errors) or "it gave no reason"
    _errors.clear()
    return f"llama.cpp could not {action}: {logged}."


class Entry(NamedTuple):
    """One token of a step."""

    token: int
    position: int
    sequence: int
    needs_logits: bool


class Model:
    def __init__(self, file: Path, setup: Setup) -> None:
        params = llama_cpp.llama_model_default_params()
        kind, _, index = setup.device.partition(":")
        no_devices = (ctypes.c_void_p * 1)()
        if kind == "cpu":
            params.devices, params.n_gpu_layers = ctypes.addressof(no_devices), 0
        else:
            _require_backend(kind)
            params.n_gpu_layers, params.main_gpu = -1, int(index or 0)
            params.split_mode = llama_cpp.LLAMA_SPLIT_MODE_NONE
        self.pointer = llama_cpp.llama_model_load_from_file(bytes(file), params)
        if not self.pointer:
            raise UserError(f"{describe_failure(f'load {file}')} Export or download it again.")
        weakref.finalize(self, llama_cpp.llama_model_free, self.pointer)
        self.decoder_start_id = (
            setup.model.decoder_start_id if setup.model.encoder_decoder else None
        )
        vocab = llama_cpp.llama_model_get_vocab(self.pointer)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        if self.vocab_size != setup.model.vocab_size:
            raise UserError(
                f"{file} has a vocabulary of {self.vocab_size} tokens, and the model's config has "
                f"{setup.model.vocab_size}. Name a .gguf file that was made from this model."
            )


def _require_backend(kind: str) -> None:
    built = llama_cpp.llama_print_system_info()
    if not (llama_cpp.llama_supports_gpu_offload() and any(b in built for b in BACKENDS[kind])):
        raise UserError(
            f"llama.cpp finds no {kind} device. Install a llama-cpp-python that was built for "
            "it, or uninstall it so that gensweep builds one, or set `device: cpu`."
        )


class Context:
    """A KV cache for `sequences` sequences of at least `length` tokens each."""

    def __init__(self, model: Model, settings: dict[str, Any], sequences: int, length: int) -> None:
        params = llama_cpp.llama_context_default_params()
        for name, value in settings.items():
            setattr(params, name, value)
        params.n_seq_max, params.n_batch = sequences, STEP_TOKENS
        params.n_ctx = sequences * 256 * -(-length // 256)  # llama.cpp's own granularity
        if model.decoder_start_id is not None:  # an encoder reads its whole prompt in one pass
            params.n_batch = params.n_ubatch = params.n_ctx
        self.model, self.params = model, params
        self.pointer = llama_cpp.llama_init_from_model(model.pointer, params)
        if not self.pointer:
            raise RuntimeError(
                describe_failure(f"allocate a KV cache for {sequences} × {length} tokens")
            )
        self._batch = llama_cpp.llama_batch_init(params.n_batch, 0, 1)
        weakref.finalize(self, _free_context, self.pointer, self._batch, model)
        self._memory = llama_cpp.llama_get_memory(self.pointer)
        self.sequences, self.length = sequences, params.n_ctx // sequences

    def get_decoder_prompt(self, prompt: Tokens) -> Tokens:
        """What the decoder reads first: the prompt, or a start token once the encoder has run."""
        if self.model.decoder_start_id is None:
            return prompt
        entries = [Entry(token, i, 0, True) for i, token in enumerate(prompt)]
        if status := llama_cpp.llama_encode(self.pointer, self._fill(entries)):
            raise RuntimeError(describe_failure(f"encode (status {status})"))
        return [self.model.decoder_start_id]

    def decode(self, entries: Sequence[Entry]) -> None:
        if status := llama_cpp.llama_decode(self.pointer, self._fill(entries)):
            raise RuntimeError(describe_failure(f"decode (status {status})"))

    def _fill(self, entries: Sequence[Entry]) -> object:
        batch = self._batch
        batch.n_tokens = len(entries)
        tokens, positions, requested = batch.token, batch.pos, batch.logits
        sequences, sequence_counts = batch.seq_id, batch.n_seq_id
        for i, entry in enumerate(entries):
            tokens[i], positions[i], sequences[i][0], requested[i] = entry
            sequence_counts[i] = 1
        return batch

    def logits(self, index: int, count: int = 1) -> Logits:
        """A [count, vocabulary] view from entry `index` of the last step. Waits for the device."""
        first = llama_cpp.llama_get_logits_ith(self.pointer, index)
        if not first:
            raise RuntimeError(describe_failure("give logits"))
        floats = ctypes.c_float * (count * self.model.vocab_size)
        buffer = floats.from_address(ctypes.addressof(first.contents))
        return np.frombuffer(memoryview(buffer), np.float32).reshape(count, -1)

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)  # the cells, not the bytes behind them

    def remove_tokens(self, sequence: int, start: int = 0) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, -1):
            raise RuntimeError("llama.cpp cannot rewind a model with a recurrent state.")

    def move_sequence(self, sequence: int, to: int) -> None:
        self.remove_tokens(to)
        llama_cpp.llama_memory_seq_cp(self._memory, sequence, to, -1, -1)
        self.remove_tokens(sequence)


def _free_context(pointer: int, batch: object, model: Model) -> None:
    """Takes the model only to keep it alive until its context is gone."""
    llama_cpp.llama_free(pointer)
    llama_cpp.llama_batch_free(batch)
