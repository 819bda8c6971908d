"""One timed call. Every engine's tokens are timed and counted here, and nowhere else."""

import math
import time
from collections.abc import Callable
from typing import Any

from gensweep.core.errors import EngineFailure
from gensweep.core.tokens import Tokens, truncate_at_eos
from gensweep.engines.base import Decoding, Engine


def time_call(
    engine: Engine,
    prompts: list[Tokens],
    decoding: Decoding,
    eos_ids: tuple[int, ...],
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, Any]:
    """The call's seconds, each row's tokens, and each token's time where the engine marks them."""
    marks: list[tuple[int | None, int, float]] = []

    def mark(row: int | None = None, tokens: int = 1, at: float | None = None) -> None:
        marks.append((row, tokens, clock() if at is None else at))

    engine.synchronize()
    start = clock()
    rows = engine.generate(prompts, decoding, mark)
    logprobs = engine.read_logprobs() if decoding.logprobs else None
    engine.synchronize()
    end = clock()

    outputs = _validate_outputs(
        [truncate_at_eos(list(row), eos_ids) for row in rows], len(prompts), decoding
    )
    times: list[list[float]] = [[] for _ in prompts]
    for row, count, at in marks if decoding.num_beams == 1 else ():
        if not start <= at <= end:
            raise EngineFailure("the engine marked a token outside the call; use time.perf_counter")
        for row_times in times if row is None else [times[row]]:
            row_times += [round(at - start, 6)] * count
    return {
        "seconds": end - start,
        "outputs": outputs,
        "logprobs": None if logprobs is None else _validate_logprobs(logprobs, outputs),
        "times": [
            row_times[: len(output)] if len(row_times) >= len(output) else None
            for row_times, output in zip(times, outputs, strict=True)
        ],
    }


def _validate_logprobs(rows: list[list[float]], outputs: list[Tokens]) -> list[list[float]]:
    kept = [list(row[: len(output)]) for row, output in zip(rows, outputs, strict=False)]
    is_finite = all(math.isfinite(value) for row in kept for value in row)
    if list(map(len, kept)) != list(map(len, outputs)) or not is_finite:
        raise EngineFailure("read_logprobs must return a finite value for each token of each row")
    return kept


def _validate_outputs(outputs: list[Tokens], prompts: int, decoding: Decoding) -> list[Tokens]:
    if len(outputs) != prompts:
        raise EngineFailure(f"the engine returned {len(outputs)} outputs for {prompts} prompts")
    limit = decoding.max_new_tokens
    for output in outputs:
        if not 0 < len(output) <= limit:
            raise EngineFailure(
                f"the engine returned {len(output)} tokens, not 1 to {limit}; "
                "it must return the new tokens alone, with the end-of-sequence id"
            )
        if decoding.force_length and len(output) < limit:
            raise EngineFailure(
                f"the engine ended after {len(output)} of exactly {limit} tokens; "
                "it must not choose end-of-sequence under `force_length`"
            )
    return outputs
