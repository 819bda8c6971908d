"""OpenVINO: exported with optimum-intel, and run by OpenVINO GenAI."""

import random
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from gensweep.core.errors import UserError
from gensweep.core.model_files import read_configs
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, Exported, Mark, Session, Setup
from gensweep.engines.converted import ConvertedEngine
from gensweep.engines.openvino import exporter
from gensweep.engines.openvino.exporter import GRAPH, MODEL_TYPES
from gensweep.engines.openvino.session import (
    StatefulSession,
    compile_stateful,
    count_maskable_positions,
)

WHOLE_BATCH_TOKENS = 2**30  # the scheduler's default of 256 would split the prefill into steps

SNIPPET = """\
import numpy as np
import openvino as ov
import openvino_genai as genai

properties = {properties!r}
pipeline = genai.ContinuousBatchingPipeline({path!r}, genai.SchedulerConfig(), "CPU", properties)
config = genai.GenerationConfig(max_new_tokens=32, stop_token_ids={stop_ids!r})
config.set_eos_token_id(min(config.stop_token_ids))
prompt = ov.Tensor(np.array([ids], np.int64))
new_ids = pipeline.generate([prompt], [config])[0].m_generation_ids[0]
"""


class OpenVino(ConvertedEngine):
    """Generates with GenAI's paged-attention pipeline, which is also what LLMPipeline wraps.

    Using it directly needs no padding, and gives each row of a batch its own random seed.
    """

    title = "OpenVINO"
    precisions: ClassVar[Mapping[str, str]] = {
        "fp32": "fp32 weights, arithmetic and KV cache",
        "int8": "int8 weights per channel, dynamic int8 activations, fp16 KV cache",
        "int4": "int4 weights in groups of 64 with an int8 output layer; otherwise as int8",
    }
    devices = ("cpu",)
    features = frozenset(
        {"batch", "beams", "sampling", "repetition_penalty", "token_times", "logits", "session"}
        | {"logprobs"}
    )
    export_options: ClassVar[Mapping[str, str]] = {
        "group_size": "int4 weights that share a scale; -1 is a whole channel",
        "symmetric": "quantize with no zero point",
    }
    run_options: ClassVar[Mapping[str, str]] = {
        "inference_precision": "arithmetic of a quantized model: f32 (default), bf16 or f16",
        "kv_cache_precision": "KV cache of a quantized model: f16 (default), f32, bf16 or u8",
        "activation_group_size": "activations that share an int8 scale (16); 0 keeps them float",
    }
    packages = ("openvino-genai", "openvino")

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding | None, batch_size: int) -> str | None:
        if setup.model.model_type not in MODEL_TYPES:
            return f"optimum-intel cannot export {setup.model.model_type} models for GenAI"
        if setup.precision == "fp32" and setup.options:
            return f"fp32 is exact, so it takes no {' or '.join(setup.options)}"
        if setup.precision == "int8" and "group_size" in setup.options:
            return "OpenVINO's int8 weights have one scale per channel, so no group_size"
        if decoding and decoding.logprobs:
            if decoding.temperature not in (0, 1):
                return "OpenVINO GenAI returns logprobs at temperature 1 only"
            if decoding.force_length:
                return "OpenVINO GenAI's logprobs ignore the mask of a forced length"
        if decoding and decoding.num_beams > 1:
            if decoding.force_length:
                return "OpenVINO GenAI's beam search cannot force a length"
            if decoding.temperature > 0 or decoding.repetition_penalty != 1:
                return "OpenVINO GenAI's beam search has no sampling and no repetition penalty"
        return None

    @classmethod
    def convert(cls, source: Path, target: Path, setup: Setup) -> Exported:
        exporter.export_model(source, target, setup)
        return cls.inspect(target, setup)

    @classmethod
    def inspect(cls, path: Path, setup: Setup) -> Exported:
        _require_graph(path)
        return exporter.describe_artifact(path, setup.precision)

    @classmethod
    def snippet(cls, path: Path, setup: Setup) -> str:
        stop_ids = _get_stop_ids(setup)
        return SNIPPET.format(
            path=str(path), properties=_build_properties(setup), stop_ids=stop_ids
        )

    def load(self, path: Path, setup: Setup) -> None:
        if setup.device != "cpu":
            raise UserError(f"The openvino engine cannot use {setup.device}. Set device: cpu.")
        _require_graph(path)
        super().load(path, setup)
        self._path, self._setup = path, setup
        self._maskable = count_maskable_positions(read_configs(path)[0])
        _ = self._pipeline if setup.role == "plain" else self._stateful

    @cached_property
    def _pipeline(self) -> Any:
        import openvino_genai as genai

        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = WHOLE_BATCH_TOKENS
        properties = _build_properties(self._setup)
        return genai.ContinuousBatchingPipeline(self._path, scheduler, "CPU", properties)

    @cached_property
    def _stateful(self) -> Any:
        return compile_stateful(self._path / GRAPH, _build_properties(self._setup))

    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        import numpy as np
        import openvino

        self.check_length(max(map(len, prompts)), decoding.max_new_tokens)
        seeds = random.Random(decoding.seed)  # with one seed, equal prompts get equal samples
        requests = [
            self._pipeline.add_request(
                row,
                openvino.Tensor(np.array([prompt], np.int64)),
                self._build_generation_config(decoding, seeds.getrandbits(32)),
            )
            for row, prompt in enumerate(prompts)
        ]
        if decoding.num_beams > 1:
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
            return [_select_best_hypothesis(request) for request in requests]
        outputs: list[Tokens] = [[] for _ in prompts]
        self._logprobs: list[list[float]] = [[] for _ in prompts]
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()
            for row, request in enumerate(requests):
                while request.can_read():
                    for output in request.read().values():
                        new_ids = output.generated_ids
                        outputs[row] += new_ids
                        mark(row, len(new_ids))
                        if decoding.logprobs:
                            self._logprobs[row] += output.generated_log_probs
        _require_finished(requests)
        return outputs

    def read_logprobs(self) -> list[list[float]]:
        return self._logprobs

    def _build_generation_config(self, decoding: Decoding, seed: int) -> Any:
        import openvino_genai as genai

        config = genai.GenerationConfig()
        config.max_new_tokens = decoding.max_new_tokens
        if decoding.force_length and self._setup.model.eos_ids:
            config.min_new_tokens = decoding.max_new_tokens
        config.repetition_penalty = decoding.repetition_penalty
        config.logprobs = int(decoding.logprobs)
        config.num_beams = decoding.num_beams
        config.stop_criteria = genai.StopCriteria.EARLY
        # Left unset, these two are filled in from the artifact's generation config.
        config.stop_token_ids = _get_stop_ids(self._setup)
        config.eos_token_id = min(config.stop_token_ids)
        if decoding.temperature > 0:
            config.do_sample, config.rng_seed = True, seed
            config.temperature, config.top_p = decoding.temperature, decoding.top_p
            config.top_k = decoding.top_k or config.top_k
        return config

    def session(self, prompt: Tokens, max_new_tokens: int) -> Session:
        self.check_length(len(prompt), max_new_tokens)
        all_rows = self._setup.role == "target"
        return StatefulSession(self._stateful, prompt, all_rows, self._maskable)

    def settings(self) -> dict[str, Any]:
        """The pipeline hides its compiled model, so a graph of one node stands in for it."""
        import openvino
        from openvino import opset13 as ops

        properties = _build_properties(self._setup)
        if self._setup.role == "plain":
            value = ops.parameter([1], openvino.Type.f32)
            probe = openvino.Model([ops.relu(value)], [value])
            compiled = openvino.Core().compile_model(probe, "CPU", properties)
        else:
            compiled = self._stateful
        read = compiled.get_property
        return {
            "threads": read("INFERENCE_NUM_THREADS"),
            "inference_precision": read("INFERENCE_PRECISION_HINT").get_type_name(),
            "kv_cache_precision": read("KV_CACHE_PRECISION").get_type_name(),
            "activation_group_size": read("DYNAMIC_QUANTIZATION_GROUP_SIZE"),
        }


def _build_properties(setup: Setup) -> dict[str, Any]:
    """Left alone, OpenVINO computes in bf16 where it can and keeps an 8 or 16-bit KV cache.

    Its own activation group of 32 is a little faster than 16, but changes more tokens.
    """
    exact, options = setup.precision == "fp32", setup.options
    return {
        "INFERENCE_NUM_THREADS": setup.threads,
        "ENABLE_HYPER_THREADING": True,  # or else the thread count is capped at the physical cores
        "ENABLE_CPU_PINNING": False,  # parallel jobs would all be pinned to the first cores
        "INFERENCE_PRECISION_HINT": options.get("inference_precision", "f32"),
        "KV_CACHE_PRECISION": options.get("kv_cache_precision", "f32" if exact else "f16"),
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": options.get("activation_group_size", 0 if exact else 16),
    }


def _get_stop_ids(setup: Setup) -> set[int]:
    """GenAI insists on one, so a model without any gets an id that it cannot produce."""
    return set(setup.model.eos_ids) or {setup.model.vocab_size}


def _require_graph(path: Path) -> None:
    if not (path / GRAPH).is_file():
        raise UserError(
            f"{path} has no {GRAPH}. Name a directory from `optimum-cli export openvino`."
        )


def _require_finished(requests: list[Any]) -> None:
    """The scheduler drops a request that it has no memory for, and raises nothing."""
    import openvino_genai as genai

    if any(request.get_status() != genai.GenerationStatus.FINISHED for request in requests):
        raise MemoryError("OpenVINO GenAI dropped a sequence for lack of KV cache memory.")


def _select_best_hypothesis(request: Any) -> Tokens:
    _require_finished([request])
    return list(request.read_all()[0].generated_ids)


ENGINE = OpenVino
