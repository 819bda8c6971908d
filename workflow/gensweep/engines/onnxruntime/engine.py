"""ONNX Runtime GenAI, on graphs from its own builder. Only the export imports torch."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from gensweep.core.errors import Unsupported, UserError
from gensweep.core.tokens import Tokens
from gensweep.engines.base import TUNED, Decoding, Exported, Mark, Session, Setup
from gensweep.engines.converted import ConvertedEngine
from gensweep.engines.smoothing import LLAMA_TYPES

if TYPE_CHECKING:
    from collections.abc import Mapping

    from gensweep.engines.base import Logits

CONFIG = "genai_config.json"
GRAPH = "model.onnx"
TARGET_GRAPH = "target.onnx"  # beside the usual graph, and on the same weights file
STEP_LOGITS = "step_logits"  # its extra output: a row for each token of a step after the prefill

# GenAI masks every token that equals the pad id, wherever it stands. No prompt holds -1, and the
# embedding's Gather reads it as the last row.
PAD = -1
MAX_BATCH = 32

# The builder's text-only architectures whose whole state is a KV cache.
ARCHITECTURES = frozenset(
    {"ChatGLMForConditionalGeneration", "ChatGLMModel"}
    | {
        f"{family}ForCausalLM"
        for family in (
            *("Ernie4_5", "Gemma", "Gemma2", "Gemma3", "GptOss", "Granite", "HunYuanDenseV1"),
            *("InternLM2", "Llama", "Mistral", "Nemotron", "Olmo", "Phi", "Phi3", "Qwen2"),
            *("Qwen3", "SmolLM3"),
        )
    }
)

SNIPPET = """\
import onnxruntime_genai as og

og.disable_telemetry_events()
config = og.Config({path!r})
config.overlay({overlay!r})
model = og.Model(config)
params = og.GeneratorParams(model)
params.set_search_options(
    max_length=len(ids) + 32, do_sample=False, repetition_penalty=1.0, random_seed=0
)
generator = og.Generator(model, params)
generator.append_tokens(ids)
new_ids = []
while not generator.is_done():
    generator.generate_next_token()
    new_ids.append(int(generator.get_next_tokens()[0]))
"""


class OnnxRuntime(ConvertedEngine):
    title = "ONNX Runtime GenAI"
    precisions: ClassVar[Mapping[str, str]] = {
        "fp32": "32-bit floats throughout",
        "int8": "int8 weights in blocks, the output layer included",
        "int4": "int4 weights in blocks, the output layer included",
        TUNED: "int8, with as many matrices at int4 as the quality gate allows (CPU only)",
    }
    devices = ("cpu", "cuda")
    # No beams: GenAI's search counts the prompt in a hypothesis' length, and so picks other ones.
    features = frozenset(
        {"batch", "sampling", "repetition_penalty", "token_times", "logits", "logprobs", "session"}
    )
    export_options: ClassVar[Mapping[str, str]] = {
        "block_size": "weights that share a scale: 16 to 256; default 64 at int8, 32 at int4",
        "accuracy_level": "activations in quantized layers on a CPU: 4 is int8, 1 is fp32",
        "algorithm": "how weights are rounded: default, rtn or k_quant",
        "symmetric": "false gives each block a zero point",
        "int8_layers": "what int4 leaves at int8: none, output, or sensitive (output included)",
        "smooth": "even out activation channels first, in models with Llama's layers",
    }
    run_options: ClassVar[Mapping[str, str]] = {
        "spinning": "false makes idle threads sleep, which is slower but saves power",
    }
    packages = ("onnxruntime-genai", "onnxruntime-genai-cuda", "onnxruntime", "onnxruntime-gpu")

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding | None, batch_size: int) -> str | None:
        if setup.model.architecture not in ARCHITECTURES:
            name = setup.model.architecture or "a config.json that lists no architectures"
            return f"ONNX Runtime GenAI's builder has no plain text decoder for {name}"
        if not setup.model.eos_ids:
            return "ONNX Runtime GenAI needs a model with an end-of-sequence id"
        if setup.precision == TUNED and setup.device != "cpu":
            return f"{TUNED} selects its mix for CPU kernels, not for {setup.device}"
        if setup.precision == TUNED and setup.model.model_type not in LLAMA_TYPES:
            return f"{TUNED} needs one of these model types: {', '.join(sorted(LLAMA_TYPES))}"
        if batch_size > MAX_BATCH:
            return f"ONNX Runtime GenAI takes batches of at most {MAX_BATCH}"
        if batch_size > 1 and decoding and decoding.repetition_penalty != 1:
            return "in a batch, ONNX Runtime GenAI's repetition penalty also penalizes the padding"
        return None

    @classmethod
    def convert(cls, source: Path, target: Path, setup: Setup) -> Exported:
        from gensweep.engines.onnxruntime.exporter import export_model
        from gensweep.engines.onnxruntime.mixing import export_tuned

        (export_tuned if setup.precision == TUNED else export_model)(source, target, setup)
        return cls.inspect(target, setup)

    @classmethod
    def convert_again(cls, source: Path, target: Path, previous: Path, setup: Setup) -> None:
        from gensweep.engines.onnxruntime.mixing import export_tuned

        if setup.precision == TUNED:
            export_tuned(source, target, setup, previous)
        else:
            cls.convert(source, target, setup)

    @classmethod
    def inspect(cls, path: Path, setup: Setup) -> Exported:
        from gensweep.engines.onnxruntime.graph import describe_artifact

        return describe_artifact(
            path / _read_saved_config(path, setup)["decoder"]["filename"], setup.precision
        )

    @classmethod
    def snippet(cls, path: Path, setup: Setup) -> str:
        return SNIPPET.format(path=str(path), overlay=json.dumps(_build_config_overlay(setup)))

    def load(self, path: Path, setup: Setup) -> None:
        import onnxruntime_genai as og

        super().load(path, setup)
        og.disable_telemetry_events()
        self.setup = setup
        saved = _read_saved_config(path, setup)
        self.context = saved["context_length"]
        self.graph = saved["decoder"]["filename"]
        exported_here = (path / TARGET_GRAPH).exists()
        if exported_here and setup.role == "target":
            self.graph = TARGET_GRAPH
        self.overlay = _build_config_overlay(setup)
        self.overlay["model"]["decoder"]["filename"] = self.graph
        config = og.Config(str(path))
        config.overlay(json.dumps(self.overlay))
        _set_provider(config, setup)
        self.model = og.Model(config)
        self.last_column_only = not exported_here and self._is_pruned()
        if self.last_column_only and setup.role == "target":
            raise Unsupported("the artifact was built with prune_lm_head, so cannot verify drafts")

    def _is_pruned(self) -> bool:
        generator = self._create_generator(max_length=3)
        generator.append_tokens([0, 0])
        return bool(generator.get_output("logits").shape[1] == 1)

    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        import numpy as np

        from gensweep.engines.logprobs import compute_logprobs

        width = max(map(len, prompts))
        self.check_length(width, decoding.max_new_tokens)
        if self.last_column_only and min(map(len, prompts)) < width:
            raise Unsupported(
                "the artifact was built with prune_lm_head, which corrupts batches of mixed lengths"
            )
        generator = self._create_generator(
            batch_size=len(prompts), **self._build_search_options(decoding, width)
        )
        padded = [prompt + [PAD] * (width - len(prompt)) for prompt in prompts]
        generator.append_tokens(np.array(padded, np.int32))
        steps = []  # get_sequence would omit a single sequence's end-of-sequence id
        self.step_logprobs, eos_ids = [], self.setup.model.eos_ids
        while not generator.is_done():
            logits = generator.get_logits()[:, -1] if decoding.logprobs else None
            generator.generate_next_token()
            steps.append(generator.get_next_tokens().tolist())
            mark()
            if logits is not None:
                self.step_logprobs.append(compute_logprobs(logits, steps[-1], decoding, eos_ids))
        return [[token for token in row if token != PAD] for row in zip(*steps, strict=True)]

    def read_logprobs(self) -> list[list[float]]:
        return list(map(list, zip(*self.step_logprobs, strict=True)))

    def _build_search_options(self, decoding: Decoding, width: int) -> dict[str, Any]:
        length = width + decoding.max_new_tokens
        search: dict[str, Any] = {
            "max_length": length,
            "min_length": length if decoding.force_length else 0,
            "repetition_penalty": float(decoding.repetition_penalty),
        }
        if decoding.temperature > 0:
            vocabulary = self.setup.model.vocab_size
            search |= {
                "do_sample": True,
                "temperature": float(decoding.temperature),
                # With top_k 0, GenAI's top_p samples from far outside the nucleus.
                "top_k": min(decoding.top_k or vocabulary, vocabulary),
                "top_p": float(decoding.top_p),
                "random_seed": decoding.seed % 2**31,
            }
        return search

    def _create_generator(self, **search: Any) -> Any:
        import onnxruntime_genai as og

        params = og.GeneratorParams(self.model)
        params.set_search_options(**{**GREEDY, **search})
        try:
            return og.Generator(self.model, params)
        except RuntimeError as error:
            if "LongRoPE" not in str(error):  # only the graph says that a model has it
                raise
            raise Unsupported(f"{self.title} runs a LongRoPE model one prompt at a time") from None

    def session(self, prompt: Tokens, max_new_tokens: int) -> Session:
        self.check_length(len(prompt), max_new_tokens)
        generator = self._create_generator(
            max_length=min(len(prompt) + max_new_tokens, self.context)
        )
        return _Session(generator, prompt, STEP_LOGITS if self.graph == TARGET_GRAPH else "logits")

    def settings(self) -> dict[str, Any]:
        options = self.overlay["model"]["decoder"]["session_options"]  # GenAI has no getter
        return {
            "device": self.model.device_type.lower(),
            "graph": self.graph,
            "threads": options["intra_op_num_threads"],
            "spinning": options["session.intra_op.allow_spinning"] == "1",
        }


GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "min_length": 0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "random_seed": 0,  # unseeded, even a greedy generator first waits milliseconds for entropy
}


class _Session:
    def __init__(self, generator: Any, prompt: Tokens, output: str) -> None:
        self.generator = generator
        self.output = output
        self.length = 0
        self.append(prompt)

    def append(self, tokens: Tokens) -> None:
        self.generator.append_tokens(tokens)
        self.length += len(tokens)

    def logits(self, count: int = 1) -> Logits:
        rows: Logits = (
            self.generator.get_logits()[0] if count == 1 else self._get_step_logits(count)
        )
        return rows

    def _get_step_logits(self, count: int) -> Any:
        import numpy as np

        rows = self.generator.get_output(self.output)[0]
        if len(rows) < count:  # a prefill computes only its last row
            first, *rest = self.generator.get_sequence(0)[-count:].tolist()
            self.rewind(count)
            self.append([first])
            first_row = self.logits().copy()
            self.append(rest)
            rows = np.concatenate([first_row, self.logits(count - 1)])
        return rows[-count:].astype(np.float32, copy=False)

    def rewind(self, count: int) -> None:
        if count:
            self.length -= count
            self.generator.rewind_to(self.length)


def _read_saved_config(path: Path, setup: Setup) -> Any:
    if not (path / CONFIG).is_file():
        raise UserError(f"{path / CONFIG} is missing. Name a directory that GenAI's builder wrote.")
    saved = json.loads((path / CONFIG).read_bytes())["model"]
    eos = saved["eos_token_id"]
    # An overlay can add such ids, but not remove them.
    if not set(eos if isinstance(eos, list) else [eos]) <= set(setup.model.eos_ids):
        raise UserError(
            f"{path / CONFIG} ends sequences at {eos}, but the model does at "
            f"{list(setup.model.eos_ids)}. Set model.eos_token_id in that file to the model's."
        )
    return saved


def _build_config_overlay(setup: Setup) -> dict[str, Any]:
    spinning = setup.options.get("spinning", True)
    session_options = {
        "intra_op_num_threads": setup.threads,
        "inter_op_num_threads": 1,
        "session.intra_op.allow_spinning": "1" if spinning else "0",
    }
    if setup.role != "plain":  # the other model needs the cores as soon as this one's step ends
        session_options["session.force_spinning_stop"] = "1"
    return {
        "model": {
            "pad_token_id": PAD,
            "eos_token_id": list(setup.model.eos_ids),
            "decoder": {"session_options": session_options},
        }
    }


def _set_provider(config: Any, setup: Setup) -> None:
    import onnxruntime_genai as og

    kind, _, index = setup.device.partition(":")
    config.clear_providers()
    if kind == "cuda":
        if not og.is_cuda_available():
            raise UserError(
                f"device {setup.device} is absent: this build of ONNX Runtime GenAI has no CUDA. "
                "Use device: cpu, or install onnxruntime-genai-cuda."
            )
        config.append_provider("cuda")
        config.set_provider_option("cuda", "device_id", index or "0")
        config.set_provider_option("cuda", "use_tf32", "0")


ENGINE = OnnxRuntime
