"""Export a model for one engine and precision, and prove that the result loads and generates."""

import math
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors import safe_open

from gensweep.core.errors import EngineFailure
from gensweep.engines import BUILT_IN
from gensweep.engines.base import Decoding, Exported
from gensweep.runtime.worker_process import Worker
from gensweep.specs.job import Job
from gensweep.specs.targets import Artifact, Export, Runner
from gensweep.stages.calibration import build_calibration
from gensweep.store.cache import build_entry

MIN_PROMISED_FRACTION = 0.8
BITS = {
    "fp32": 32,
    "bf16": 16,
    "fp16": 16,
    "f16": 16,
    "int8": 8,
    "fp8": 8,
    "q8_0": 8,
    "int4": 4,
    "q4_0": 4,
}


def export_artifact(spec: Artifact, job: Job) -> None:
    """Store the artifact, or why there is none."""
    name = spec.label
    start = time.perf_counter()
    entry = build_entry(spec.entry, partial(_export_and_verify, spec, job))
    if entry.status == "ok":
        job.print_status(f"Exported {name} in {time.perf_counter() - start:.0f} s")
    else:
        job.print_status(f"Could not export {name}: {entry.reason}")


def _export_and_verify(spec: Artifact, job: Job, directory: Path) -> Export:
    target = directory / "artifact"
    target.mkdir()
    exporter = replace(spec, environment=spec.export_environment or spec.environment)
    calibration, calibration_records = build_calibration(spec) if spec.calibration else (None, [])
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(Runner(exporter), job, job.threads))
        start = time.perf_counter()
        reply = worker.send_request(
            "export",
            engine=spec.engine,
            source=spec.source,
            target=None if spec.supplied else target,
            setup=replace(worker.build_setup(spec), calibration=calibration),
        )
        export_s = time.perf_counter() - start
        made = any(target.iterdir())
        if not made:
            target.rmdir()
        exported = Exported(**reply) if reply else Exported("as the engine loads it; not inspected")
        _check_share(exported, spec.setup.precision)
        path = target if made else spec.source
        # Where a built-in engine loads the source as it is, the timing job is the proof.
        if made or spec.supplied or spec.engine not in BUILT_IN:
            if spec.export_environment:
                stack.close()
                worker = stack.enter_context(Worker(Runner(spec), job, job.threads))
            worker.load(path)
            worker.send_request(
                "generate", job.call_timeout_s, prompts=[[5, 6, 7]], decoding=Decoding(2)
            )
    files = [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]
    if reply and not made and not spec.supplied:  # a model's directory may hold much else
        files = list(path.glob("model*.safetensors")) or files
    scheme = exported.scheme
    if calibration:
        own_count, count = len(calibration_records), len(calibration.prompts)
        scheme += f"; calibrated on {own_count} dataset and {count - own_count} built-in prompts"
    return Export(
        engine=spec.engine,
        setup=spec.setup,
        source=spec.source,
        scheme=scheme,
        quantized_share=exported.quantized_share,
        export_s=export_s if made else None,
        size_mb=sum(file.stat().st_size for file in files) / 1e6,
        step_mb=_estimate_step_mb(spec, exported) if reply and not spec.supplied else None,
        calibration_records=calibration_records,
    )


def _check_share(exported: Exported, precision: str) -> None:
    share = exported.quantized_share or 0
    if share < MIN_PROMISED_FRACTION * exported.promised_share:
        raise EngineFailure(
            f"only {share:.0%} of the weights are quantized, where {precision} promises "
            f"{exported.promised_share:.0%}; its timings would mislead"
        )


def _estimate_step_mb(spec: Artifact, exported: Exported) -> float | None:
    """Dense causal models only: each step reads every matrix, but for the input embedding."""
    bits, model = BITS.get(spec.setup.precision), spec.setup.model
    shapes: dict[str, list[int]] = {}
    for file in spec.source.glob("model*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            shapes |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    if not bits or not shapes or model.encoder_decoder or any("expert" in name for name in shapes):
        return None
    matrices = [shape for shape in shapes.values() if len(shape) == 2]
    tables = [math.prod(shape) for shape in matrices if shape[0] == model.vocab_size]
    weights = sum(map(math.prod, matrices)) - sum(tables[1:])
    share = exported.quantized_share or 1
    return weights * (share * bits + (1 - share) * 32) / 8e6
