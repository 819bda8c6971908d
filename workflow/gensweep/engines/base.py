"""The protocol between gensweep and an inference engine.

This module needs only the standard library, and engine modules import their library inside
methods, so that planning can read an engine's declarations without paying for its start-up.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from gensweep.core.tokens import Tokens

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Logits = NDArray[np.float32]


FLOAT_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}  # as torch names them
TUNED = "tuned"  # the precision of an export that selects its own mix
TUNED_RECIPE = "tuned_recipe.json"  # in such an artifact; it holds calibration prompts' token ids
FEATURES = {
    "batch": "batches",
    "beams": "beam search",
    "sampling": "sampling",
    "repetition_penalty": "a repetition penalty",
    "encoder_decoder": "encoder-decoder models",
    "token_times": "token times",
    "logits": "logits for forced tokens",
    "logprobs": "log-probabilities",
    "session": "speculative decoding",
    "assisted": "transformers' assisted generation",
    "compile": "compiling",
}


@dataclass(frozen=True)
class ModelInfo:
    """What planning knows of a model, from its config.json and generation_config.json."""

    model_type: str
    architecture: str
    encoder_decoder: bool
    vocab_size: int
    context: int | None  # positions; None where the architecture has no fixed limit
    eos_ids: tuple[int, ...]
    pad_id: int  # the model's own, or else its first end-of-sequence id
    decoder_start_id: int | None
    trust_remote_code: bool = False
    allow_pickle: bool = False
    forced_bos_id: int | None = None  # the decoder's first token; it selects NLLB's language

    @property
    def first_token_id(self) -> int | None:
        """The token with which every output must start. Only encoder-decoder models force one."""
        return self.forced_bos_id if self.encoder_decoder else None


@dataclass(frozen=True)
class Calibration:
    """What an export at `TUNED` precision measures on, and the quality that it must keep there."""

    prompts: list[Tokens]  # none of them is timed or judged
    min_top1: float  # the gate's limits, with a margin
    max_kl: float | None = None


@dataclass(frozen=True)
class Setup:
    """How a model is built and run. `export` may depend on `model`, `precision`, the kind of
    `device`, `calibration` and the engine's `export_options` alone: one artifact serves every
    other setting."""

    model: ModelInfo
    precision: str
    threads: int = 1
    device: str = "cpu"
    compile: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    role: str = "plain"  # in speculation: "target" checks many tokens a step, "draft" proposes
    batch_parts: int = 1  # as the engine's own `batch_parts` answered for the calls to come
    calibration: Calibration | None = None  # only `export` gets it, and only at `TUNED` precision
    adapter: str | None = None  # a peft directory that `load` attaches without merging it

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether the engine may compile or capture a graph for each shape."""
        return self.compile or "decode" in self.options


@dataclass(frozen=True)
class Decoding:
    """What one call asks for. Nothing else, such as the model's generation config, may apply.

    Beam search ends as soon as `num_beams` hypotheses have finished, and returns the one with
    the best log probability ÷ length: transformers' `early_stopping=True`.

    `logprobs` are log softmax(logits ÷ temperature) over the whole vocabulary: before top_k and
    top_p, at temperature 1 if greedy, and without end-of-sequence ids under `force_length`.
    """

    max_new_tokens: int
    force_length: bool = False  # never choose an end-of-sequence id
    num_beams: int = 1
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0  # 1 is off
    repetition_penalty: float = 1.0
    seed: int = 0
    logprobs: bool = False  # `read_logprobs` follows the call

    @property
    def is_greedy(self) -> bool:
        """Whether each token is the one with the best score."""
        return not self.temperature and self.num_beams == 1

    def to_greedy(self) -> Decoding:
        """The same lengths and penalty, with neither sampling nor beams."""
        return replace(
            self, num_beams=1, temperature=0.0, top_k=0, top_p=1.0, seed=0, logprobs=False
        )


@dataclass(frozen=True)
class Exported:
    """What an export made, as read back from the files that it wrote."""

    scheme: str  # exact, such as "int8 weights, block 64, int8 activations"
    quantized_share: float | None = None  # of the matrix-multiply weights, by count
    promised_share: float = 0.0  # what the precision's name promises; far less fails the export


class Mark(Protocol):
    """Notes that new tokens exist. Call it only once they are on the host."""

    def __call__(self, row: int | None = None, tokens: int = 1, at: float | None = None) -> None:
        """`row` None means every row of the batch; `at` is a `time.perf_counter()` reading."""


class Session(Protocol):
    """One sequence with its KV cache."""

    def append(self, tokens: Tokens) -> None:
        """Run these tokens through the model in one step."""

    def logits(self, count: int = 1) -> Logits:
        """[count, vocabulary]: what follows each of the last `count` tokens of the last step.

        The array is valid until the next call. Only a "target" is asked for more than one row.
        """

    def rewind(self, count: int) -> None:
        """Forget the last `count` appended tokens. An `append` always comes next."""


class Engine:
    """An inference engine. Only `load` and `generate` are required."""

    precisions: ClassVar[Mapping[str, str]] = {}  # name -> meaning; empty accepts any name
    devices: ClassVar[tuple[str, ...]] = ("cpu", "cuda", "mps")
    features: ClassVar[frozenset[str]] = frozenset({"batch", "encoder_decoder"})
    export_options: ClassVar[Mapping[str, str]] = {}  # name -> meaning
    run_options: ClassVar[Mapping[str, str]] = {}
    packages: ClassVar[tuple[str, ...]] = ()  # the main one first; results show their versions

    def load(self, path: Path, setup: Setup) -> None:
        """Load the artifact strictly: a missing or unexpected weight is an error."""
        raise NotImplementedError

    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        """The new tokens of each unpadded prompt, end-of-sequence included.

        Whatever follows a row's first end-of-sequence id is ignored. No state, such as a cached
        prefix or a random generator, may carry from one call to the next.
        """
        raise NotImplementedError

    def read_logprobs(self) -> list[list[float]]:
        """For each token of the last call, which had `Decoding.logprobs`. It is timed with it."""
        raise NotImplementedError

    @classmethod
    def refuses(cls, setup: Setup, decoding: Decoding | None, batch_size: int) -> str | None:
        """Why this cannot run, beyond what the declarations say. Imports nothing.

        With `decoding` None the question is whether the model can be exported and loaded.
        """
        return None

    @classmethod
    def batch_parts(cls, model: ModelInfo, decoding: Decoding, batch_size: int) -> int:
        """Into how many parts, decoded side by side, such a batch is worth splitting at most."""
        return 1

    @classmethod
    def export(cls, source: Path, target: Path, setup: Setup) -> Exported | None:
        """Write an artifact for the model in `source` into the empty directory `target`.

        If it writes nothing, `load` takes the source directory as it is.
        """
        return None

    @classmethod
    def reexport(cls, source: Path, target: Path, previous: Path, setup: Setup) -> None:
        """As `export`, for new weights of the model whose artifact is `previous`.

        It may reuse that artifact's calibration, and skip checks of the architecture.
        """
        cls.export(source, target, setup)

    @classmethod
    def inspect(cls, path: Path, setup: Setup) -> Exported | None:
        """What an artifact that the user supplied holds, where that can be read."""
        return None

    @classmethod
    def snippet(cls, path: Path, setup: Setup) -> str | None:
        """Python that loads the artifact without gensweep, and given `ids`, the token ids of one
        prompt, leaves at most 32 greedy tokens in `new_ids`."""
        return None

    def settings(self) -> dict[str, Any]:
        """Precision and thread settings, as read back from the loaded runtime."""
        return {}

    def session(self, prompt: Tokens, max_new_tokens: int) -> Session:
        """A session that has read `prompt`, and has room for `max_new_tokens` more.

        An encoder-decoder model has encoded the prompt and read its decoder's start token. If it
        has a `forced_bos_id`, the first logits are 0 for that token and -inf for every other.
        """
        raise NotImplementedError

    def forced_logits(self, prompt: Tokens, continuation: Tokens) -> Iterator[Logits]:
        """The [vocabulary] logits before each token of `continuation`, one step at a time."""
        session = self.session(prompt, len(continuation))
        yield session.logits()[0]
        for token in continuation[:-1]:
            session.append([token])
            yield session.logits()[0]

    def synchronize(self) -> None:
        """Wait until the device has finished its queued work."""

    def count_compilations(self) -> int:
        """How often it has compiled or captured for a new shape. A call that does is a warm-up."""
        return 0

    def release_memory(self) -> None:
        """Free what is kept for the shapes of earlier calls, before a cell of other shapes."""

    def peak_vram_mb(self) -> float | None:
        """The device memory's peak since the last call, which this resets. None on a CPU."""
        return None
