"""Decoding on tensors of fixed shape, with each step replayed as one CUDA graph.

The model code is transformers' own. On a CPU the same functions run without graphs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from transformers.cache_utils import DynamicLayer

from gensweep.core.errors import Unsupported
from gensweep.core.tokens import Tokens
from gensweep.engines.base import Decoding, Mark, ModelInfo
from gensweep.engines.torch import static_attention as attention
from gensweep.engines.torch.graphs import GraphCache, HostQueue
from gensweep.engines.torch.processors import create_penalties, create_warpers
from gensweep.engines.torch.session import TorchSession, create_rewindable_cache
from gensweep.engines.torch.static_cache import CacheMemory, round_up_to_bucket
from gensweep.engines.torch.static_fp8 import replace_fp8_linears
from gensweep.engines.torch.static_fusion import LayerCompiler, fuse_norms, fuse_projections
from gensweep.engines.torch.static_state import Shape, StaticState

if TYPE_CHECKING:
    from gensweep.engines.base import Logits

SMALLEST_WIDTH = 16
SMALLEST_CAPACITY = 128
# A larger prefill is not limited by kernel launches, and its graph would only hold memory.
MAX_CAPTURED_PREFILL_TOKENS = 2048
PROBE_PROMPT, PROBE_CONTINUATION = [5, 6, 7, 8, 9], [10, 11]
MIN_PROBE_CORRELATION = {torch.float32: 0.9999, torch.float16: 0.99, torch.bfloat16: 0.98}


class StaticDecoder:
    """Takes over a loaded model. A call or a new session ends the session before it."""

    def __init__(self, model: Any, info: ModelInfo, compile_layers: bool) -> None:
        self.model, self.info = model, info
        self.layer_count = _count_cache_layers(model)
        self.graphs = GraphCache(model.device)
        self.eos_ids = torch.tensor(info.eos_ids, dtype=torch.long, device=model.device)
        self.compiler: LayerCompiler | None = None
        self.release_memory()
        _set_attention(model, "eager")  # some releases' sdpa ignores a cap on the scores
        expected = _read_probe_logits(TorchSession(model, PROBE_PROMPT, info, verifies=False))
        _set_attention(model, attention.NAME)
        if not info.encoder_decoder:  # cross-attention projects two inputs
            fuse_norms(model)
            fuse_projections(model)
        replace_fp8_linears(model)
        self._check_probe(expected)
        if compile_layers:
            self.compiler = LayerCompiler(model)
        self.release_memory()

    def release_memory(self, slot_count: int = 0) -> None:
        """Drop every shape with its graphs. The next cache gets `slot_count` batch × positions."""
        self.states: dict[Shape, StaticState] = {}
        self.memory, self.slot_count = CacheMemory(), slot_count
        self.graphs.clear()

    @torch.no_grad()
    def generate(self, prompts: list[Tokens], decoding: Decoding, mark: Mark) -> list[Tokens]:
        """As `Engine.generate`, without beams."""
        state, width = self.load_prompts(prompts, decoding.max_new_tokens)
        processors = create_penalties(decoding) + create_warpers(decoding)
        rules = replace(decoding, max_new_tokens=0, seed=0)
        if decoding.temperature:
            torch.manual_seed(decoding.seed)

        def choose(logits: torch.Tensor) -> torch.Tensor:
            return self._choose_tokens(state, logits[:, -1], decoding, processors)

        def run_steps() -> Iterator[torch.Tensor]:
            yield self.run_prefill(state, width, rules, choose)
            for _ in range(decoding.max_new_tokens - 1):
                yield self.run_step(state, state.tokens, 1, rules, choose)

        steps = []
        queue = HostQueue(state.tokens.new_empty(len(prompts) + 1))
        for *tokens, are_all_finished in queue.stream(run_steps()):
            mark()
            steps.append(tokens)
            if are_all_finished:
                break
        return [list(row) for row in zip(*steps, strict=True)]

    def load_prompts(self, prompts: list[Tokens], max_new_tokens: int) -> tuple[StaticState, int]:
        """The state that now holds `prompts`, and the width of its decoder's prefill."""
        longest = max(map(len, prompts))
        width = round_up_to_bucket(longest, SMALLEST_WIDTH)
        width, source_width = max(longest, min(width, self.info.context or width)), 0
        if self.info.encoder_decoder:
            width, source_width = 1, width
        capacity = round_up_to_bucket(width + max_new_tokens, SMALLEST_CAPACITY)
        shape = Shape(len(prompts), capacity, source_width)
        if shape.slot_count > self.slot_count:
            self.release_memory(shape.slot_count)
        if shape not in self.states:
            arguments = self.layer_count, shape, self.memory, self.slot_count
            self.states[shape] = StaticState(self.model, *arguments)
        self.states[shape].load_prompts(prompts, width, self.info.decoder_start_id)
        return self.states[shape], width

    def run_prefill(
        self, state: StaticState, width: int, key: object, finish: Callable[[Any], Any]
    ) -> Any:
        """`finish` of the logits after the prompts. `key` identifies `finish`."""
        shape = state.shape
        if shape.batch_size * (shape.source_width or width) > MAX_CAPTURED_PREFILL_TOKENS:
            return finish(state.prefill(width))
        return self.graphs.run(("prefill", shape, width, key), lambda: finish(state.prefill(width)))

    def run_step(
        self,
        state: StaticState,
        tokens: torch.Tensor,
        row_count: int,
        key: object,
        finish: Callable[[Any], Any],
    ) -> Any:
        """`finish` of the logits after `tokens`, which must be the same tensor for each `key`."""

        def step() -> Any:
            if self.compiler:  # each further token count would be compiled again
                self.compiler.is_enabled = tokens.shape[1] == 1
            try:
                return finish(state.step(tokens, row_count))
            finally:
                if self.compiler:
                    self.compiler.is_enabled = False

        return self.graphs.run(("step", state.shape, tokens.shape[1], row_count, key), step)

    def _choose_tokens(
        self, state: StaticState, logits: torch.Tensor, decoding: Decoding, processors: list[Any]
    ) -> torch.Tensor:
        """Each row's next token, and then whether every row has ended."""
        scores = logits.float() if processors or decoding.temperature else logits
        if decoding.force_length:
            scores = scores.index_fill_(1, self.eos_ids, -torch.inf)
        for processor in processors:
            scores = processor(state.history, scores)
        if decoding.temperature:  # an exact draw, which torch.multinomial checks on the host
            noise = torch.empty_like(scores).exponential_().clamp_(min=1e-30)
            scores = scores.softmax(-1).div_(noise)
        torch.argmax(scores, -1, keepdim=True, out=state.tokens)
        state.is_finished |= (state.tokens == self.eos_ids).any(-1)
        return torch.cat([state.tokens[:, 0], state.is_finished.all()[None]])

    def _check_probe(self, expected: torch.Tensor) -> None:
        """Refuse a model that takes its positions or its masks from somewhere else."""
        try:
            actual = _read_probe_logits(StaticSession(self, PROBE_PROMPT, 2, verifies=False))
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {error}"[:200]
            raise Unsupported(f"{_describe_refusal(self.model)} ({cause})") from error
        correlation = torch.cosine_similarity(
            *(logits - logits.mean(-1, keepdim=True) for logits in (actual, expected))
        )
        if not correlation.min() >= MIN_PROBE_CORRELATION[self.model.dtype]:
            raise Unsupported(f"{_describe_refusal(self.model)} (its logits differ there)")


class StaticSession:
    """One sequence, for speculation and forced tokens. A rewind only moves the cursor."""

    @torch.no_grad()
    def __init__(
        self, decoder: StaticDecoder, prompt: Tokens, max_new_tokens: int, verifies: bool
    ) -> None:
        self.decoder, self.verifies = decoder, verifies
        self.state, self.length = decoder.load_prompts([prompt], max_new_tokens)
        self.tokens = [] if decoder.info.encoder_decoder else prompt
        self.rows = _convert_to_numpy(
            decoder.run_prefill(self.state, self.length, None, _convert_to_float)
        )

    def append(self, tokens: Tokens) -> None:
        self._run_step(tokens, len(tokens) if self.verifies else 1)

    def logits(self, count: int = 1) -> Logits:
        if count > len(self.rows):  # the prefill computed only its last row
            self.rewind(count)
            self._run_step(self.tokens[-count:], count)
        return self.rows[-count:]

    def rewind(self, count: int) -> None:
        self.length -= count
        self.state.cursor.length.fill_(self.length)

    @torch.no_grad()
    def _run_step(self, tokens: Tokens, row_count: int) -> None:
        self.length += len(tokens)
        if self.length > self.state.shape.capacity:
            raise ValueError(f"the session has room for {self.state.shape.capacity} positions")
        inputs = self.state.inputs[:, : len(tokens)].copy_(torch.tensor([tokens]))
        self.rows = _convert_to_numpy(
            self.decoder.run_step(self.state, inputs, row_count, None, _convert_to_float)
        )
        self.tokens = list(tokens)


def _set_attention(model: Any, name: str) -> None:
    for module in model.modules():  # T5's stacks have copies of the config
        if hasattr(module, "config"):
            module.config._attn_implementation = name


def _convert_to_float(logits: torch.Tensor) -> torch.Tensor:
    return logits[0].float()


def _convert_to_numpy(logits: torch.Tensor) -> Logits:
    rows: Logits = logits.cpu().numpy()
    return rows


def _read_probe_logits(session: TorchSession | StaticSession) -> torch.Tensor:
    rows = [torch.tensor(session.logits())]
    for token in PROBE_CONTINUATION:
        session.append([token])
        rows.append(torch.tensor(session.logits()))
    return torch.cat(rows)


def _describe_refusal(model: Any) -> str:
    return f"{model.config.model_type} models need decode: generate, not static"


def _count_cache_layers(model: Any) -> int:
    layers = create_rewindable_cache(model.config).layers
    if any(type(one) is not DynamicLayer for one in layers):
        raise Unsupported(_describe_refusal(model))
    return len(layers)
