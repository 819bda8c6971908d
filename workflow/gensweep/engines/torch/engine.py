"""PyTorch through transformers' own `generate`: the baseline that people compare with."""

from __future__ import annotations

import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from gensweep.core.errors import Unsupported, suggest_choice
from gensweep.core.tokens import Tokens
from gensweep.engines.base import FLOAT_TYPES, Decoding, Engine, Exported, Mark, Session, Setup
from gensweep.engines.torch.inputs import get_cache_keyword, pad_prompts

if TYPE_CHECKING:
    from collections.abc import Mapping

    from torch import Tensor

DYNAMIC = ("int8_dynamic", "int8_decoder_dynamic")
MIN_CAPABILITY = {"int4": (8, 0), "fp8": (8, 9)}  # CUDA compute capability
DECODE_LOOPS = ("generate", "static")
SMALLEST_STATIC_CACHE = 128  # positions; sizes double from here, so that few shapes are compiled


def is_static(setup: Setup) -> bool:
    """Whether the setup decodes with `StaticDecoder` and not with transformers' `generate`."""
    return bool(setup.options.get("decode") == "static")


class Torch(Engine):
    precisions: ClassVar[Mapping[str, str]] = {
        "fp32": "32-bit floats throughout, with TF32 off",
        "bf16": "bfloat16 weights and activations",
        "fp16": "float16 weights and activations",
        "int8_dynamic": "int8 weights, and activations quantized on the fly (CPU only)",
        "int8_decoder_dynamic": "int8_dynamic, but an encoder-decoder's encoder stays fp32",
        "int8": "int8 weights and float activations, through torchao",
        "int4": "int4 weights and bfloat16 activations, through torchao (CUDA only)",
        "fp8": "fp8 weights and activations, through torchao (CUDA only)",
    }
    features = frozenset(
        {"batch", "beams", "sampling", "repetition_penalty", "encoder_decoder"}
        | {"token_times", "logits", "logprobs", "session", "assisted", "compile"}
    )
    run_options: ClassVar[Mapping[str, str]] = {
        "attention": "transformers' attn_implementation, such as sdpa or eager",
        "decode": "generate (default) is transformers' loop; static replays CUDA graphs",
    }
    packages = ("torch", "transformers", "torchao")

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding | None, batch_size: int) -> str | None:
        if setup.precision in DYNAMIC and setup.device != "cpu":
            return f"{setup.precision} runs only on the CPU; use int8"
        if setup.precision == "int8_decoder_dynamic" and not setup.model.encoder_decoder:
            return "int8_decoder_dynamic needs an encoder-decoder model; use int8_dynamic"
        if setup.precision in MIN_CAPABILITY and not setup.device.startswith("cuda"):
            return f"torchao has a stable {setup.precision} kernel only on CUDA"
        if (decode := setup.options.get("decode", "generate")) not in DECODE_LOOPS:
            return f"options.decode cannot be {decode!r}. {suggest_choice(decode, DECODE_LOOPS)}"
        if setup.compile and setup.precision in DYNAMIC:
            return f"torch.compile cannot trace the layers of {setup.precision}"
        if setup.adapter and (setup.precision not in FLOAT_TYPES or is_static(setup)):
            return "an unmerged adapter needs fp32, bf16 or fp16, without decode: static"
        if is_static(setup):
            if decoding and decoding.logprobs:
                return "decode: static returns no logprobs"
            if "attention" in setup.options:
                return "decode: static has its own attention; remove options.attention"
            if setup.model.first_token_id is not None:
                return "decode: static cannot apply the model's forced_bos_token_id"
            return (
                "decode: static has no beam search" if decoding and decoding.num_beams > 1 else None
            )
        if setup.compile and (setup.role != "plain" or (decoding and decoding.num_beams > 1)):
            return "transformers compiles neither beam search nor speculative decoding"
        return None

    @classmethod
    def export(cls, source: Path, target: Path, setup: Setup) -> Exported:
        from gensweep.engines.torch.artifact import export_model

        return export_model(source, target, setup)

    @classmethod
    def inspect(cls, path: Path, setup: Setup) -> Exported:
        from gensweep.engines.torch.artifact import inspect_artifact

        return inspect_artifact(path, setup)

    @classmethod
    def snippet(cls, path: Path, setup: Setup) -> str:
        from gensweep.engines.torch.snippet import render_load_snippet

        return render_load_snippet(path, setup)

    def load(self, path: Path, setup: Setup) -> None:
        import torch

        from gensweep.engines.torch.artifact import load_model

        torch.set_num_threads(setup.threads)
        torch.set_float32_matmul_precision("highest")
        model = load_model(path, setup)
        if setup.adapter:
            from gensweep.engines.torch.swap import AttachedAdapter

            self.adapter = AttachedAdapter(model, Path(setup.adapter))
        self.model, self.path, self.setup = model, path, setup
        self.assistant: Any = None
        self.static: Any = None
        self.caches: dict[tuple[int, ...], Any] = {}  # of compiled `generate`, by shape
        self.cache_count = 0
        if setup.compile:
            # Past the limit on shapes, torch would run the model uncompiled.
            torch._dynamo.config.recompile_limit = 256
            torch._dynamo.config.fail_on_recompile_limit_hit = True
        if is_static(setup):
            from gensweep.engines.torch.static import StaticDecoder

            self.static = StaticDecoder(self.model, setup.model, setup.compile)

    def swap_adapter(self, base: Path, adapter: Path) -> bool:
        """Apply `adapter` in place of the last one. False if that takes a new export."""
        from gensweep.engines.torch.swap import swap_merged_weights

        if self.setup.adapter:
            if not self.adapter.swap_weights(adapter):
                self.load(self.path, replace(self.setup, adapter=str(adapter)))
            return True
        if self.static or self.setup.precision not in (*FLOAT_TYPES, *DYNAMIC):
            return False
        return bool(swap_merged_weights(self.model, base, adapter, self.setup))

    def assist(self, draft: Engine, max_draft: int) -> None:
        """From now on, use transformers' assisted generation with this loaded engine's model."""
        if not isinstance(draft, Torch):
            raise Unsupported("transformers' assisted generation needs a draft on the torch engine")
        if self.setup.compile or self.static or draft.static:
            raise Unsupported("transformers' assisted generation is neither compiled nor static")
        from gensweep.engines.torch.assisted import patch_assistant_rewind

        patch_assistant_rewind()
        self.assistant = draft.model
        self.assistant.generation_config.num_assistant_tokens = max_draft
        self.assistant.generation_config.num_assistant_tokens_schedule = "constant"

    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        import torch

        from gensweep.engines.torch.processors import LogprobRecorder

        if self.static:
            return list(self.static.generate(prompts, decoding, mark))
        if self.assistant is not None and (len(prompts) > 1 or decoding.num_beams > 1):
            raise Unsupported("transformers' assisted generation takes one prompt and no beams")
        ids, mask = pad_prompts(prompts, left=not self.setup.model.encoder_decoder)
        prefix_length = 1 if self.setup.model.encoder_decoder else len(ids[0])
        if decoding.temperature > 0:
            torch.manual_seed(decoding.seed)
        recorder = LogprobRecorder(decoding) if decoding.logprobs else None
        # torchao's tensors and CUDA graphs fail under inference_mode; generate has its no_grad.
        sequences = self.model.generate(
            input_ids=torch.tensor(ids, device=self.model.device),
            attention_mask=torch.tensor(mask, device=self.model.device),
            streamer=_Streamer(mark) if decoding.num_beams == 1 else None,
            assistant_model=self.assistant,
            logits_processor=[recorder] if recorder else None,
            **_build_generation_kwargs(decoding),
            **(
                self._get_compile_arguments(ids, prefix_length + decoding.max_new_tokens)
                if self.setup.compile
                else {}
            ),
        )
        new_tokens: list[Tokens] = sequences[:, prefix_length:].tolist()
        self.logprobs = recorder.collect_logprobs(sequences) if recorder else []
        return new_tokens

    def read_logprobs(self) -> list[list[float]]:
        return self.logprobs

    def _get_compile_arguments(self, ids: list[Tokens], length: int) -> dict[str, Any]:
        """One cache per shape: torch records its CUDA graph again whenever a cache moves."""
        from transformers import CompileConfig, EncoderDecoderCache, StaticCache

        lengths = [max(SMALLEST_STATIC_CACHE, 1 << (length - 1).bit_length())]
        if self.setup.model.encoder_decoder:
            lengths.append(len(ids[0]))
        shape = (len(ids), *lengths)
        if shape not in self.caches:
            config = self.model.config.get_text_config(decoder=True)
            caches = [StaticCache(config, max_cache_len=length) for length in lengths]
            self.caches[shape] = EncoderDecoderCache(*caches) if caches[1:] else caches[0]
            self.cache_count += 1
        self.caches[shape].reset()
        compile_config = CompileConfig()  # reduce-overhead, which means CUDA graphs on a GPU
        compile_config._compile_all_devices = True
        return {get_cache_keyword(self.model): self.caches[shape], "compile_config": compile_config}

    def session(self, prompt: Tokens, max_new_tokens: int) -> Session:
        verifies = self.setup.role == "target"
        if self.static:
            from gensweep.engines.torch.static import StaticSession

            session: Session = StaticSession(self.static, prompt, max_new_tokens, verifies)
            return session
        from gensweep.engines.torch.session import TorchSession

        return TorchSession(self.model, prompt, self.setup.model, verifies)

    def count_compilations(self) -> int:
        return int(self.static.graphs.capture_count if self.static else self.cache_count)

    def release_memory(self) -> None:
        import torch

        self.caches.clear()
        if self.static:
            self.static.release_memory()
        if self.model.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()

    def settings(self) -> dict[str, Any]:
        import torch

        return {
            "dtype": str(self.model.dtype).removeprefix("torch."),
            "device": str(self.model.device),
            "threads": torch.get_num_threads(),
            "attention": self.model.config._attn_implementation,
            "float32_matmul_precision": torch.get_float32_matmul_precision(),
            "quantized_kernels": (
                torch.backends.quantized.engine if self.setup.precision in DYNAMIC else None
            ),
            "compile": self.setup.compile,
            "decode": "static" if self.static else "generate",
        }

    def synchronize(self) -> None:
        import torch

        if self.model.device.type != "cpu":
            torch.accelerator.synchronize(self.model.device)

    def peak_vram_mb(self) -> float | None:
        import torch

        if self.model.device.type != "cuda":  # MPS keeps no peak
            return None
        peak_bytes: int = torch.cuda.max_memory_reserved(self.model.device)
        torch.cuda.reset_peak_memory_stats(self.model.device)
        return peak_bytes / 1e6


class _Streamer:
    """Marks each step. transformers hands over host tensors, and the prompt first."""

    def __init__(self, mark: Mark) -> None:
        self.mark = mark
        self.has_seen_prompt = False

    def put(self, tokens: Tensor) -> None:  # [batch], or [1, accepted] when assisted
        if self.has_seen_prompt:
            self.mark(tokens=tokens.shape[1] if tokens.ndim == 2 else 1)
        self.has_seen_prompt = True

    def end(self) -> None:
        pass


def _build_generation_kwargs(decoding: Decoding) -> dict[str, Any]:
    search: dict[str, Any] = {
        "max_new_tokens": decoding.max_new_tokens,
        "repetition_penalty": float(decoding.repetition_penalty),
        "do_sample": decoding.temperature > 0,
    }
    if decoding.force_length:
        search["min_new_tokens"] = decoding.max_new_tokens
    if decoding.num_beams > 1:
        search |= {"num_beams": decoding.num_beams, "early_stopping": True}
    if decoding.temperature > 0:
        search["temperature"] = float(decoding.temperature)
        search |= {"top_k": decoding.top_k, "top_p": decoding.top_p}
    return search


ENGINE = Torch
