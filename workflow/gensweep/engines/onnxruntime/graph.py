"""Reading and editing the builder's ONNX graph, without touching its weights file."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
import onnx.parser

from gensweep.core.errors import UserError
from gensweep.engines.base import TUNED, Exported
from gensweep.engines.onnxruntime.engine import STEP_LOGITS

FLOAT_NAMES = {
    onnx.TensorProto.FLOAT: "fp32",
    onnx.TensorProto.FLOAT16: "fp16",
    onnx.TensorProto.BFLOAT16: "bf16",
}
HEAD = "/lm_head/MatMul"  # the start of the output layer's node name
RESCORING = "lm_head.rescoring.weight"
SMOOTHED = "gensweep.smoothed"
ACTIVATIONS = {1: "fp32", 2: "fp16", 3: "bf16", 4: "int8"}  # by MatMulNBits' accuracy_level

# Batches are padded on the right, so a row's last token in a prefill is at its length − 1, and in
# any later step at the step's end. The builder's prune_lm_head always takes the end.
LAST_POSITION = """
    zero = Constant <value_ints = [0]> ()
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    step = Shape <start = 1, end = 2> (input_ids)
    lengths = ReduceSum <keepdims = 1> (attention_mask, one)
    ends = Min (lengths, step)
"""
LAST_ROW = """
    positions = Sub (ends, one)
"""
STEP_ROWS = """
    total = Shape <start = 1, end = 2> (attention_mask)
    is_prefill = Equal (total, step)
    count = Where (is_prefill, one, step)
    back = Neg (count)
    start = Squeeze (back)
    stop = Squeeze (zero)
    stride = Squeeze (one)
    offsets = Range (start, stop, stride)
    positions = Add (ends, offsets)
"""
GATHER = """
    indices = Unsqueeze (positions, two)
    rows = GatherND <batch_dims = 1> (hidden, indices)
"""
LAST_OF_STEP = f"""
    last = Constant <value_ints = [-1]> ()
    logits = Gather <axis = 1> ({STEP_LOGITS}, last)
"""


def prune_output_layer(graph_file: Path, target_file: Path, smoothed: bool) -> None:
    """Make the graph compute logits for each row's last token alone, and write a second graph
    for speculative targets, which also gives them for every token of a step after the prefill."""
    for file, verifies in ((target_file, True), (graph_file, False)):
        model = onnx.load(graph_file, load_external_data=False)
        _prune_graph(model.graph, verifies)
        if smoothed:
            model.graph.metadata_props.add(key=SMOOTHED, value="true")
        onnx.save(model, file)


def _prune_graph(graph: Any, verifies: bool) -> None:
    index, head = next(
        (index, node) for index, node in enumerate(graph.node) if node.name.startswith(HEAD)
    )
    selection = _parse_nodes(LAST_POSITION + (STEP_ROWS if verifies else LAST_ROW) + GATHER)
    selection[-1].input[0], head.input[0] = head.input[0], selection[-1].output[0]
    for node in reversed(selection):
        graph.node.insert(index, node)
    for value in [value for value in graph.value_info if value.name.startswith("/lm_head/")]:
        graph.value_info.remove(value)
    logits = next(output for output in graph.output if output.name == "logits")
    if verifies:
        next(node for node in graph.node if "logits" in node.output).output[0] = STEP_LOGITS
        graph.node.extend(_parse_nodes(LAST_OF_STEP))
        graph.output.append(logits)
        graph.output[-1].name = STEP_LOGITS
        graph.output[-1].type.tensor_type.shape.dim[1].dim_param = "step_rows"
    logits.type.tensor_type.shape.dim[1].dim_value = 1  # how GenAI knows that a graph is pruned


def _parse_nodes(text: str) -> list[Any]:
    return [onnx.parser.parse_node(line) for line in text.splitlines() if line.strip()]


def describe_artifact(graph_file: Path, precision: str) -> Exported:
    """The scheme of the graph's matrix multiplies, which must be mostly of this precision."""
    graph = onnx.load(graph_file, load_external_data=False).graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    weights: Counter[str] = Counter()  # by number format
    details = set()
    for node in graph.node:
        if node.op_type == "MatMulNBits":
            facts = {attribute.name: attribute.i for attribute in node.attribute}
            weights[f"int{facts['bits']}"] += facts["K"] * facts["N"]
            floats = FLOAT_NAMES[initializers[node.input[2]].data_type]
            activations = ACTIVATIONS.get(facts.get("accuracy_level", 0), floats)
            zero_points = " with zero points" if any(node.input[3:4]) else ""
            details.add(f"block {facts['block_size']}{zero_points}, {activations} activations")
        elif node.op_type in ("MatMul", "MoE"):
            for tensor in (initializers[name] for name in node.input if name in initializers):
                weights[FLOAT_NAMES[tensor.data_type]] += math.prod(tensor.dims)
    formats = [name for name, _ in weights.most_common()]
    # int4 may keep so many layers at int8 that those are the majority.
    held = "int4" if "int4" in formats else next(iter(formats), "no weights that can be read")
    if held != precision and not (precision == TUNED and details):
        raise UserError(f"{graph_file} holds {held}, not {precision}. Set precision to match.")
    if not details:
        return Exported(f"{held} weights and activations")
    total = weights.total()
    shares = " and ".join(f"{weights[name] / total:.0%} {name}" for name in formats)
    quantized = sum(count for name, count in weights.items() if name.startswith("int"))
    scheme = f"{shares if len(formats) > 1 else held} weights, {'; '.join(sorted(details))}"
    if any(note.key == SMOOTHED for note in graph.metadata_props):
        scheme += ", smoothed channels"
    if RESCORING in initializers:
        scheme += ", top logits rescored from fp16 weights"
    return Exported(scheme, quantized / total, promised_share=1.0)
