"""One sequence on a stateful OpenVINO request, for quality scoring and speculation."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gensweep.core.tokens import Tokens

if TYPE_CHECKING:
    from gensweep.engines.base import Logits

FIRST_ROW = "first_logits_row"
ROTARY_TYPES = {"granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3"}
MAX_MASKED = 128  # positions; bounds the attention that is spent on forgotten tokens


def count_maskable_positions(config: dict[str, Any]) -> int:
    """How many forgotten tokens may stay in the cache. A sliding window would count them."""
    safe = config["model_type"] in ROTARY_TYPES and not config.get("sliding_window")
    return MAX_MASKED if safe else 0


def compile_stateful(graph: Path, properties: dict[str, Any]) -> Any:
    """Compile the graph with one more input, so that the output layer can skip unread rows."""
    import numpy as np
    import openvino
    from openvino import opset13 as ops

    core = openvino.Core()
    model = core.read_model(graph)
    head = model.output("logits").get_node()
    while head.get_type_name() != "MatMul":  # past any bias, scale or soft cap
        head = head.input_value(0).get_node()
    first_row = ops.parameter([1], np.int64, name=FIRST_ROW)
    first_row.output(0).set_names({FIRST_ROW})
    rows = ops.slice(head.input_value(0), first_row, [np.iinfo(np.int64).max], [1], [1])
    head.input(0).replace_source_output(rows.output(0))
    model.add_parameters([first_row])
    model.validate_nodes_and_infer_types()
    return core.compile_model(model, "CPU", properties)


class StatefulSession:
    """A request of its own, whose state is the KV cache.

    Cutting that state means copying all of it, which costs more than a step. So `rewind` masks
    the forgotten positions, and cuts only once there are more than `maskable` of them.
    """

    def __init__(self, compiled: Any, prompt: Tokens, all_rows: bool, maskable: int) -> None:
        import numpy as np

        self._request = compiled.create_infer_request()
        self._inputs = [port.get_any_name() for port in compiled.inputs]
        self._all_rows, self._maskable = all_rows, maskable
        self._mask = np.ones(0, np.int64)  # per cached position; 0 where forgotten
        self._run_step(prompt, first_row=-1)

    def append(self, tokens: Tokens) -> None:
        self._run_step(tokens, first_row=0 if self._all_rows else -1)

    def logits(self, count: int = 1) -> Logits:
        rows: Logits = self._request.get_tensor("logits").data[0, -count:]
        return rows

    def rewind(self, count: int) -> None:
        import openvino

        (live,) = self._mask.nonzero()
        kept = live[: len(live) - count]
        self._mask[live[len(kept) :]] = 0
        if len(self._mask) - len(kept) > self._maskable:
            for variable in self._request.query_state():  # [batch, heads, positions, head size]
                variable.state = openvino.Tensor(variable.state.data.take(kept, axis=2))
            self._mask = self._mask[kept]

    def _run_step(self, tokens: Tokens, first_row: int) -> None:
        import numpy as np

        start = self._mask.sum()
        self._mask = np.concatenate([self._mask, np.ones(len(tokens), np.int64)])
        inputs = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": self._mask[None],
            "position_ids": np.arange(start, start + len(tokens), dtype=np.int64)[None],
            "beam_idx": np.zeros(1, np.int32),
            FIRST_ROW: np.array([first_row], np.int64),
        }
        self._request.infer(
            {name: inputs[name] for name in self._inputs}, share_inputs=True, share_outputs=True
        )
