"""`precision: tuned` for ONNX Runtime: an int8 graph in which chosen MatMulNBits nodes are int4."""

import json
import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
import torch

from gensweep.engines import tuning
from gensweep.engines.base import TUNED_RECIPE, Setup
from gensweep.engines.gptq import Int4Matrix
from gensweep.engines.onnxruntime.engine import GRAPH, OnnxRuntime
from gensweep.engines.onnxruntime.exporter import build_graph, write_pruned_graphs
from gensweep.engines.onnxruntime.graph import HEAD, RESCORING

WEIGHTS = f"{GRAPH}.data"
PACKED_LAYERS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}
RESCORED_TOKENS = 64

logger = logging.getLogger(__name__)


def export_tuned(source: Path, target: Path, setup: Setup, previous: Path | None = None) -> None:
    """Write the mix that `tuning` selects for `setup.calibration`, or the mix of `previous`."""
    calibration, int8_setup = setup.calibration, replace(setup, precision="int8")
    with TemporaryDirectory(dir=target) as scratch:
        base, float_models = Path(scratch), list[Any]()
        build_graph(source, base, int8_setup, float_models)
        shutil.copytree(base, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns(WEIGHTS))
        model, nodes = float_models.pop(), _list_matrix_nodes(ir.load(base / GRAPH))
        head_name = next(name for name in nodes if name.startswith(HEAD))
        head_weights = model.lm_head.weight.half().numpy()
        matrices: dict[str, Int4Matrix] = {}

        def write_mix(names: list[str]) -> None:
            graph = ir.load(base / GRAPH)
            for name, node in _list_matrix_nodes(graph).items():
                if name in names:
                    _set_int4_weights(node, matrices[name])
                if name in names and name == head_name:
                    _add_rescoring(node, head_weights)
            (target / WEIGHTS).unlink(missing_ok=True)  # an earlier trial may still have it mapped
            ir.save(graph, target / GRAPH, external_data=WEIGHTS)
            write_pruned_graphs(target, int8_setup)

        def load_mix(names: list[str]) -> OnnxRuntime:
            write_mix(names)
            engine = OnnxRuntime()
            engine.load(target, replace(setup, role="target"))
            return engine

        layers = {name: _find_layers(model, name) for name in nodes}
        block_size = nodes[head_name].attributes["block_size"].as_int()
        if previous:
            recipe = json.loads((previous / TUNED_RECIPE).read_bytes())
            fitted = [tuning.Completion(**one) for one in recipe["completions"]]
            layers = {name: layers[name] for name in recipe["int4_matrices"]}
            matrices |= tuning.quantize_layers(model, layers, fitted, block_size)
            write_mix(list(layers))
            return

        assert calibration
        completions = tuning.generate_completions(load_mix([]), calibration.prompts, setup.model)
        fitted, held_out = completions[::2], completions[1::2]
        matrices |= tuning.quantize_layers(model, layers, fitted, block_size)
        del layers[head_name]
        sensitivities, logits = tuning.measure_sensitivities(model, layers, matrices, held_out)
        sensitivities[head_name] = 0  # rescoring removes its error where that decides a token
        del model, layers
        sizes = {name: matrix.codes.numel() for name, matrix in matrices.items()}

        def measure_mix(names: list[str]) -> float:
            share = sum(sizes[name] for name in names) / sum(sizes.values())
            logger.warning("Trying %.0f%% of the weights at int4", 100 * share)
            return tuning.measure_error(load_mix(names), held_out, logits, calibration)

        selected = tuning.select_matrices(sensitivities, sizes, measure_mix)
        write_mix(selected)
        recipe = {"int4_matrices": selected, "completions": list(map(asdict, fitted))}
        (target / TUNED_RECIPE).write_text(json.dumps(recipe))


def _list_matrix_nodes(model: Any) -> dict[str, Any]:
    return {node.name: node for node in model.graph if node.op_type == "MatMulNBits"}


def _find_layers(model: Any, node_name: str) -> list[Any]:
    """The linear layers behind a node such as /model/layers.0/attn/qkv_proj/MatMul_Q8."""
    path = node_name.rpartition("/")[0][1:].replace("/attn/", "/self_attn/").replace("/", ".")
    parent, dot, name = path.rpartition(".")
    return [model.get_submodule(parent + dot + part) for part in PACKED_LAYERS.get(name, [name])]


def _set_int4_weights(node: Any, matrix: Int4Matrix) -> None:
    for value in filter(None, node.inputs[1:]):
        del node.graph.initializers[value.name]
    node.resize_inputs(4)
    node.attributes["bits"] = ir.AttrInt64("bits", 4)
    tensors = {
        "codes": _pack_nibbles(matrix.codes),
        "scales": matrix.scales[..., 0],
        "zero_points": _pack_nibbles(matrix.zero_points[..., 0]),
    }
    for index, (kind, tensor) in enumerate(tensors.items(), 1):
        value = _add_initializer(node.graph, f"{node.name}/{kind}", tensor.contiguous().numpy())
        node.replace_input_with(index, value)


def _pack_nibbles(codes: Any) -> Any:
    """Two codes in each byte along the last axis, the first in its low bits."""
    padded = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return padded[..., ::2] | padded[..., 1::2] << 4


def _add_initializer(graph: Any, name: str, array: Any) -> Any:
    value = ir.val(name, const_value=ir.tensor(array))
    graph.register_initializer(value)
    return value


def _add_rescoring(head: Any, weights: Any) -> None:
    """Compute the highest logits again from fp16 `weights`, of which a step reads only their rows.

    The int4 output layer then only has to find the candidates, and its error decides no token.
    """
    graph, logits = head.graph, head.outputs[0]

    def add_node(operator: str, *inputs: Any, **attributes: Any) -> Any:
        node = ir.node(operator, inputs, attributes, num_outputs=1 + (operator == "TopK"))
        graph.append(node)
        return node.outputs[-1]

    # Its name makes `prune_output_layer` select the rows for both of its consumers.
    hidden = ir.node("Identity", [head.inputs[0]], name=f"{HEAD}/input")
    head.prepend(hidden)
    head.replace_input_with(0, hidden.outputs[0])
    count = add_node("Constant", value_ints=[min(RESCORED_TOKENS, len(weights))])
    last_axis = add_node("Constant", value_ints=[-1])
    ids = add_node("TopK", logits, count, sorted=0)  # [batch, steps, count]
    rows = add_node("Gather", _add_initializer(graph, RESCORING, weights), ids)
    column = add_node("Unsqueeze", hidden.outputs[0], last_axis)
    products = add_node("MatMul", add_node("Cast", rows, to=ir.DataType.FLOAT), column)
    exact = add_node("Squeeze", products, last_axis)
    rescored = add_node("ScatterElements", logits, ids, exact, axis=-1)
    graph.outputs[graph.outputs.index(logits)] = rescored
    rescored.type, rescored.shape = logits.type, logits.shape
    logits.name, rescored.name = f"{HEAD}/output", "logits"
