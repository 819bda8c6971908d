"""Exporting with optimum-intel, and reading back what the exported graphs hold."""

from collections import Counter
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gensweep.engines.base import Exported, Setup

# Attention models whose export GenAI runs with the same output as transformers. Recurrent and
# hybrid models are left out: their state cannot be rewound.
MODEL_TYPES = frozenset(
    """arcee biogpt bloom codegen cohere cohere2 falcon gemma2 gemma3_text glm4 gpt2 gpt_bigcode
    gpt_neo gpt_neox gpt_oss gptj granite granitemoe hunyuan_v1_dense llama ministral3 mistral
    mixtral olmo olmo2 opt persimmon phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe smollm3 stablelm
    starcoder2""".split()  # noqa: SIM905
)
GRAPH = "openvino_model.xml"
GROUP_SIZE = 64
UNPACKING = {"Convert", "Subtract", "Multiply", "Reshape", "Transpose"}
TYPE_NAMES = {"f32": "fp32", "f16": "fp16", "u8": "int8", "i8": "int8", "u4": "int4", "i4": "int4"}


def export_model(source: Path, target: Path, setup: Setup) -> None:
    """Trace the model in fp32, and compress its weights if the precision asks for that."""
    if setup.precision == "fp32":
        _trace_model(source, target, setup)
    else:
        with TemporaryDirectory(dir=target) as traced:
            _trace_model(source, Path(traced), setup)
            _compress_weights(Path(traced), target, setup)
    (target / "generation_config.json").unlink(missing_ok=True)  # GenAI would take its defaults


def _trace_model(source: Path, target: Path, setup: Setup) -> None:
    from optimum.exporters.openvino import main_export
    from optimum.intel.openvino import OVConfig

    main_export(
        str(source),
        target,
        task="text-generation-with-past",
        library_name="transformers",
        trust_remote_code=setup.model.trust_remote_code,
        ov_config=OVConfig(dtype="fp32"),  # without it, models of 1B parameters become int8
        model_loading_kwargs={
            "torch_dtype": "float32",
            "use_safetensors": None if setup.model.allow_pickle else True,
        },
    )


def _compress_weights(traced: Path, target: Path, setup: Setup) -> None:
    from optimum.intel import openvino as optimum

    model = optimum.OVModelForCausalLM.from_pretrained(
        traced, compile=False, trust_remote_code=setup.model.trust_remote_code
    )
    default_group = GROUP_SIZE if setup.precision == "int4" else -1
    weights = optimum.OVWeightQuantizationConfig(
        bits=int(setup.precision.removeprefix("int")),
        sym=bool(setup.options.get("symmetric", False)),
        group_size=setup.options.get("group_size", default_group),
        group_size_fallback="adjust",
    )
    config = optimum.OVConfig(quantization_config=weights)
    optimum.OVQuantizer(model).quantize(ov_config=config, save_directory=target)


def describe_artifact(path: Path, precision: str) -> Exported:
    """The formats of the matrix-multiply weights in the saved graph."""
    import openvino

    formats: Counter[str] = Counter()
    for node in openvino.Core().read_model(path / GRAPH).get_ops():
        if node.get_type_name() == "MatMul" and (weight := _find_stored_weight(node)):
            formats[weight[0]] += weight[1]
    total = formats.total()
    scheme = " + ".join(
        name if count == total else f"{name} ({count / total:.0%})"
        for name, count in formats.most_common()
    )
    quantized = sum(count for name, count in formats.items() if name.startswith("int"))
    return Exported(scheme, quantized / total, promised_share=0.0 if precision == "fp32" else 1.0)


def _find_stored_weight(matmul: Any) -> tuple[str, int] | None:
    """The format and size of the constant that is unpacked into this product's right side."""
    node, steps = matmul.input_value(1).get_node(), set()
    while node.get_type_name() in UNPACKING:
        steps.add(node.get_type_name())
        node = node.input_value(0).get_node()
    if node.get_type_name() != "Constant":
        return None
    stored = node.get_element_type().get_type_name()
    name, shape = f"{TYPE_NAMES.get(stored, stored)} weights", list(node.shape)
    if name.startswith("int"):
        name += ", asymmetric" if "Subtract" in steps else ", symmetric"
        name += f", group {shape[-1]}" if "Reshape" in steps else ", per channel"
    return name, prod(shape)
