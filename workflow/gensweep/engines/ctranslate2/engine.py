"""CTranslate2: causal models through its Generator, encoder-decoders through its Translator."""

from __future__ import annotations

import ctypes
import json
import math
import sysconfig
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from gensweep.core.errors import UserError
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, Exported, Mark, ModelInfo, Setup
from gensweep.engines.converted import ConvertedEngine
from gensweep.engines.ctranslate2 import exporter
from gensweep.engines.ctranslate2.exporter import MODEL_TYPES, WEIGHTS

if TYPE_CHECKING:
    from gensweep.engines.base import Logits

COMPUTE_TYPES = {"fp32": "float32", "int8": "int8_float32"}
ROWS_PER_REPLICA = 4  # at least
UNSEEDED = 2**32 - 1
NEVER_PRODUCED = 2**31 - 1  # an empty list of end tokens would mean the artifact's own

SNIPPET = """\
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ctranslate2

with ThreadPoolExecutor(1) as loader:  # loaded on the main thread, it can run at half the speed
    model = loader.submit(ctranslate2.{kind}, {path!r}, **{arguments!r}).result()
vocabulary = json.loads(Path({vocabulary!r}).read_bytes())
prompt = [vocabulary[token] for token in ids]
options = dict(beam_size=1, end_token={end_ids!r}, return_end_token=True{prefix})
"""
GENERATE = """\
results = model.generate_batch([prompt], max_length=32, include_prompt_in_result=False, **options)
new_ids = results[0].sequences_ids[0]
"""
TRANSLATE = """\
# For a batch, add max_batch_size=len(batch) // model.num_translators to use every replica.
results = model.translate_batch(
    [prompt], max_input_length=0, min_decoding_length=0, max_decoding_length=32, **options
)
new_ids = [vocabulary.index(token) for token in results[0].hypotheses[0]]
"""


class CTranslate2(ConvertedEngine):
    """In a causal batch of mixed lengths, CTranslate2 prefills up to the shortest prompt in one
    pass, and feeds the rest of the longer ones step by step.

    The repetition penalty is not declared: unlike transformers', it ignores the prompt.
    """

    title = "CTranslate2"
    precisions: ClassVar[Mapping[str, str]] = {
        "fp32": "fp32 weights, arithmetic and KV cache",
        "int8": "int8 weights per channel, dynamic int8 activations, fp32 KV cache",
    }
    devices = ("cpu", "cuda")
    features = frozenset(
        {"batch", "beams", "sampling", "encoder_decoder", "token_times", "logits", "logprobs"}
    )
    export_options: ClassVar[Mapping[str, str]] = {
        "smoothing": "SmoothQuant strength for int8 T5, Llama, Mistral and Qwen (0.5); 0 is off"
    }
    packages = ("ctranslate2",)

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding | None, batch_size: int) -> str | None:
        if setup.model.model_type not in MODEL_TYPES:
            return f"CTranslate2 cannot convert {setup.model.model_type} models"
        smoothing = setup.options.get("smoothing", 0)
        if not isinstance(smoothing, int | float) or not 0 <= smoothing <= 1:
            return f"smoothing must be a number from 0 to 1, not {smoothing!r}"
        if smoothing and not exporter.can_smooth(setup):
            return f"smoothing does not apply to {setup.precision} {setup.model.model_type} models"
        if decoding and decoding.temperature > 0 and setup.device != "cpu":
            return "on CUDA, CTranslate2 ignores a new seed and limits top_p to its top-k kernel"
        if decoding and decoding.num_beams > 1:
            if decoding.force_length:
                return "under a forced length, CTranslate2 scores beams unlike transformers"
            if decoding.temperature > 0:
                return "CTranslate2 samples beams unlike transformers"
        return None

    @classmethod
    def batch_parts(cls, model: ModelInfo, decoding: Decoding, batch_size: int) -> int:
        # A decoder's small steps keep several threads waiting on each other. But each replica
        # reads all the weights, which large causal models cannot afford, and which replica gets
        # which rows would change a seeded sample.
        splits = model.encoder_decoder and not decoding.temperature
        return max(1, batch_size // ROWS_PER_REPLICA) if splits else 1

    @classmethod
    def convert(cls, source: Path, target: Path, setup: Setup) -> Exported:
        exporter.export_model(source, target, setup)
        return cls.inspect(target, setup)

    @classmethod
    def convert_again(cls, source: Path, target: Path, previous: Path, setup: Setup) -> None:
        exporter.export_model(source, target, setup, previous)

    @classmethod
    def inspect(cls, path: Path, setup: Setup) -> Exported:
        return exporter.describe_artifact(
            _find_artifact_file(path, WEIGHTS).parent, setup.precision
        )

    @classmethod
    def snippet(cls, path: Path, setup: Setup) -> str:
        first_id = setup.model.first_token_id
        return (SNIPPET + (TRANSLATE if setup.model.encoder_decoder else GENERATE)).format(
            kind=_get_model_kind(setup),
            path=str(path),
            arguments=_build_load_arguments(setup),
            vocabulary=str(path / _get_vocabulary_name(setup)),
            end_ids=_get_end_ids(setup),
            prefix="" if first_id is None else f", target_prefix=[[vocabulary[{first_id}]]]",
        )

    def load(self, path: Path, setup: Setup) -> None:
        import ctranslate2

        super().load(path, setup)
        arguments = _build_load_arguments(setup)
        if arguments["device"] == "cuda":
            _preload_cublas()
        gpus = ctranslate2.get_cuda_device_count() if arguments["device"] == "cuda" else None
        if gpus is not None and arguments["device_index"] >= gpus:
            raise UserError(
                f"device: {setup.device} is absent, as CTranslate2 finds {gpus} CUDA devices. "
                "Set device: cpu, or run on a machine that has it."
            )
        self._setup, self._replicas = setup, arguments["inter_threads"]
        self._vocabulary = json.loads(
            _find_artifact_file(path, _get_vocabulary_name(setup)).read_bytes()
        )
        self._ids = {name: token for token, name in reversed(list(enumerate(self._vocabulary)))}
        # Loading leaves its thread a team of OpenMP threads. With more of those than CPUs, libgomp
        # sleeps between operations and decodes at half the speed. So load on a thread that ends.
        with ThreadPoolExecutor(1) as loader:
            kind = getattr(ctranslate2, _get_model_kind(setup))
            self._model = loader.submit(kind, str(path), **arguments).result()

    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        import ctranslate2

        self.check_length(max(map(len, prompts)), decoding.max_new_tokens)
        if decoding.temperature > 0:
            ctranslate2.set_random_seed(decoding.seed % UNSEEDED)
        self._logprobs: list[list[float]] = [[] for _ in prompts]
        # Beside a causal prompt of one token, the other rows would get their prompts as output.
        groups: dict[bool, list[int]] = {}
        for row, prompt in enumerate(prompts):
            alone = len(prompt) == 1 and not self._setup.model.encoder_decoder
            groups.setdefault(alone, []).append(row)
        count = self._replicas
        parts = [rows[n::count] for rows in groups.values() for n in range(min(count, len(rows)))]
        decode = partial(self._decode, prompts, decoding=decoding, mark=mark)
        if count == 1:
            decoded = list(map(decode, parts))
        else:
            with ThreadPoolExecutor(count) as pool:  # each sleeps until a replica has served it
                decoded = list(pool.map(decode, parts))
        outputs = dict(zip(chain(*parts), chain(*decoded), strict=True))
        return [outputs[row] for row in range(len(prompts))]

    def read_logprobs(self) -> list[list[float]]:
        if self._setup.model.first_token_id is not None:  # a forced token is certain
            return [[0.0, *row[1:]] for row in self._logprobs]
        return self._logprobs

    def _compute_logprobs(self, result: Any, output: Tokens, decoding: Decoding) -> list[float]:
        """`result.logits` begins with any steps that read the rest of a longer prompt."""
        from gensweep.engines.logprobs import compute_logprobs

        eos_ids, steps = self._setup.model.eos_ids, result.logits[0][-len(output) :]
        return [
            compute_logprobs(_convert_logits(step)[None], [token], decoding, eos_ids)[0]
            for step, token in zip(steps, output, strict=True)
        ]

    def _decode(
        self, prompts: list[Tokens], rows: list[int], decoding: Decoding, mark: Mark
    ) -> list[Tokens]:
        # CTranslate2's own `log_prob` is at temperature 1. Any other needs each step's logits.
        needs_logits = decoding.logprobs and decoding.temperature not in (0, 1)
        # A pool thread releases the callback. If that held the last reference to `self`, the
        # thread would destroy its own pool, which aborts the process.
        logprobs = self._logprobs

        def on_token(step: Any) -> bool:
            mark(rows[step.batch_id])
            if decoding.logprobs and not needs_logits:
                logprobs[rows[step.batch_id]].append(step.log_prob)
            return False

        batch = [self._convert_to_strings(prompts[row]) for row in rows]
        longest = decoding.max_new_tokens
        shortest = longest if decoding.force_length and self._setup.model.eos_ids else 0
        top_k = min(decoding.top_k, self._setup.model.vocab_size)
        options = {
            "beam_size": decoding.num_beams,
            "end_token": _get_end_ids(self._setup),
            "return_end_token": True,
            "callback": on_token if decoding.num_beams == 1 else None,
            "sampling_topk": top_k if decoding.temperature > 0 else 1,
            "sampling_topp": decoding.top_p,
            "sampling_temperature": decoding.temperature or 1.0,
        }
        if decoding.logprobs:
            options["return_logits_vocab" if needs_logits else "return_scores"] = True
        if self._setup.model.encoder_decoder:
            if (first_id := self._setup.model.first_token_id) is not None:
                options["target_prefix"] = [self._convert_to_strings([first_id])] * len(batch)
            results = self._translate(batch, shortest, longest, **options)
            outputs = [[self._ids[name] for name in result.hypotheses[0]] for result in results]
        else:
            results = self._model.generate_batch(
                batch,
                min_length=shortest,
                max_length=longest,
                include_prompt_in_result=False,  # this is what prefills in one pass
                **options,
            )
            outputs = [result.sequences_ids[0] for result in results]
        for row, result, output in zip(rows, results, outputs, strict=True) if needs_logits else ():
            self._logprobs[row] = self._compute_logprobs(result, output, decoding)
        return outputs

    def forced_logits(self, prompt: Tokens, continuation: Tokens) -> Iterator[Logits]:
        self.check_length(len(prompt), len(continuation))
        source, forced = (
            self._convert_to_strings(prompt),
            self._convert_to_strings(continuation[:-1]),
        )
        options = {"beam_size": 1, "end_token": [NEVER_PRODUCED], "return_logits_vocab": True}
        if self._setup.model.encoder_decoder:
            (result,) = self._translate(
                [source], 0, len(continuation), target_prefix=[forced], **options
            )
        else:
            (result,) = self._model.generate_batch(
                [source[-1:] + forced],
                static_prompt=source[:-1],  # one pass, and then steps, just as in `generate`
                cache_static_prompt=False,
                max_length=len(continuation),
                **options,
            )
        for index, step in enumerate(result.logits[0]):
            logits = _convert_logits(step)
            if index == 0 and (first_id := self._setup.model.first_token_id) is not None:
                logits[:], logits[first_id] = -math.inf, 0
            yield logits

    def settings(self) -> dict[str, Any]:
        return {
            "compute_type": self._model.compute_type,
            "device": self._model.device,
            "replicas": self._replicas,
        }

    def _convert_to_strings(self, tokens: Tokens) -> list[str]:
        return [self._vocabulary[token] for token in tokens]

    def _translate(
        self, batch: list[list[str]], shortest: int, longest: int, **options: Any
    ) -> Any:
        return self._model.translate_batch(
            batch,
            max_input_length=0,  # the default silently truncates a prompt at 1,024 tokens
            min_decoding_length=shortest,
            max_decoding_length=longest,
            **options,
        )


def _convert_logits(storage: Any) -> Logits:
    """[vocabulary], copied to the host."""
    import ctranslate2
    import numpy as np

    return np.array(storage.to_device(ctranslate2.Device.cpu), np.float32).reshape(-1)


def _get_model_kind(setup: Setup) -> str:
    return "Translator" if setup.model.encoder_decoder else "Generator"


def _get_vocabulary_name(setup: Setup) -> str:
    return "shared_vocabulary.json" if setup.model.encoder_decoder else "vocabulary.json"


def _get_end_ids(setup: Setup) -> Tokens:
    return list(setup.model.eos_ids) or [NEVER_PRODUCED]


def _build_load_arguments(setup: Setup) -> dict[str, Any]:
    device, _, index = setup.device.partition(":")
    most = min(setup.batch_parts, setup.threads) if device == "cpu" else 1
    replicas = next(count for count in range(most, 0, -1) if setup.threads % count == 0)
    return {
        "device": device,
        "device_index": int(index or 0),
        "compute_type": COMPUTE_TYPES[setup.precision],
        "inter_threads": replicas,
        "intra_threads": setup.threads // replicas,
    }


def _preload_cublas() -> None:
    """CTranslate2 opens cuBLAS 12 by name, and its wheel lies outside the loader's search path."""
    for name in ("libcublasLt.so.12", "libcublas.so.12"):
        for file in Path(sysconfig.get_path("purelib")).glob(f"nvidia/cublas/lib/{name}"):
            ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)


def _find_artifact_file(path: Path, name: str) -> Path:
    if not (path / name).is_file():
        raise UserError(
            f"{path} has no {name}. Name a directory from `ct2-transformers-converter`."
        )
    return path / name


ENGINE = CTranslate2
