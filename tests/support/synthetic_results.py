"""Seeded, made-up results in the shape of results.json. No figure here was measured."""

import hashlib
import itertools
import json
import math
import random
from dataclasses import asdict, fields

from gensweep.analysis.document import FORMAT
from gensweep.core.columns import Row, SampleRow

HARDWARE = "Example CPU, 8 cores"
# variant, engine, precision, relative speed, top-1 agreement
VARIANTS = [
    ("base", "torch", "fp32", 1.0, 1.0),
    ("onnx", "onnxruntime", "fp32", 2.6, 1.0),
    ("onnx", "onnxruntime", "int8", 4.4, 0.972),
    ("onnx", "onnxruntime", "int4", 5.8, 0.78),
    ("ct2", "ctranslate2", "int8", 2.7, 0.9),
]
CHAT = {"workload": "chat", "batch_size": 1}
WORDS = ["the", "model", "reads", "a", "prompt", "and", "writes", "one", "token", "at", "time"]


def make_grid(prompt_tokens=(64, 256), new_tokens=(16, 64), batch_size=(1, 4)):
    return [
        {"workload": "grid", "prompt_tokens": prompt, "new_tokens": new, "batch_size": batch}
        for prompt, new, batch in itertools.product(prompt_tokens, new_tokens, batch_size)
    ]


def build(models=("smol",), variants=VARIANTS, workloads=(CHAT,), threads=(2,), seed=0, noise=0.01):
    """A sweep whose processes differ in speed by `noise`. Each seed is another timing of it."""
    rng = random.Random(seed)
    texts = random.Random(0)
    document = {
        "format": FORMAT,
        "name": "demo",
        "created_at": "2027-01-01T00:00:00Z",
        "gensweep": "0.1.0",
        "config": {"models": {model: f"example/{model}" for model in models}},
        "min_top1": 0.95,
        "machines": [{"hardware": HARDWARE, "memory_mb": 16000}],
        "versions": {"torch": "2.13.0"},
        "models": {model: {"source": f"example/{model}", "revision": "abc"} for model in models},
        "datasets": {"chat": {"field": "question", "total": 80, "sampled": 4, "skipped": {}}},
        "answers": [],
        "cells": [],
        "details": [],
        "samples": {column.name: [] for column in fields(SampleRow)},
        "prompt_sets": {"prompts": [_make_prompt(texts) for _ in range(4)]},
    }
    for model, workload in itertools.product(models, workloads):
        first = len(document["cells"])
        for variant, thread_count in itertools.product(variants, threads):
            row = _make_row(model, variant, thread_count, workload, math.exp(rng.gauss(0, noise)))
            row.variant_label += f" threads={thread_count}" if len(threads) > 1 else ""
            document["cells"].append(asdict(row))
            document["details"].append(_make_detail(document, row, first, f"{seed}:{row.cell_id}"))
            _add_samples(document["samples"], row, rng)
        _mark_recommended(document, first, rng, noise)
    return document


def break_cell(document, index, status="failed", reason="The engine crashed."):
    """Leave only what a cell that did not run has."""
    kept = [*list(asdict(Row()))[:9], "device", "batch_size", "num_beams"]
    row = Row(**{key: document["cells"][index][key] for key in kept}, status=status, reason=reason)
    document["cells"][index] = asdict(row)
    document["details"][index] = dict(list(document["details"][index].items())[:6])


def write(document, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def _make_prompt(rng):
    question, reference, output = (" ".join(rng.choices(WORDS, k=k)) for k in (12, 8, 40))
    return {"text": question, "tokens": 12, "reference": reference, "source_output": output}


def _make_row(model, variant, threads, workload, drift):
    name, engine, precision, speed, top1 = variant
    prompt, new = workload.get("prompt_tokens", 41.5), workload.get("new_tokens", 58.25)
    batch = workload["batch_size"]
    ttft_ms = 2 * prompt * batch / (speed**0.2 * threads**0.8 * drift)
    tpot_ms = 90 * batch**0.3 / (speed * threads**0.6 * drift)
    latency_ms = ttft_ms + (new - 1) * tpot_ms
    rate = 1000 * new * batch / latency_ms
    meaning = repr((model, engine, precision, threads, workload))
    axes = [f"{key}={value}" for key, value in workload.items() if key != "workload"]
    return Row(
        cell_id=hashlib.sha256(meaning.encode()).hexdigest()[:12],
        model=model,
        variant=name,
        workload=workload["workload"],
        variant_label=f"{name} {precision}",
        workload_label=" ".join([workload["workload"], *(axes if len(axes) > 1 else [])]),
        engine=engine,
        precision=precision,
        device="cpu",
        threads=threads,
        prompt_tokens=prompt,
        new_tokens=new,
        batch_size=batch,
        num_beams=1,
        hardware=HARDWARE,
        status="ok",
        disturbed=False,
        slowing=False,
        measured_at="2027-01-01T00:00:00+00:00",
        samples=12,
        prompts=4,
        tokens_per_s=rate,
        tokens_per_s_low=rate * 0.99,
        tokens_per_s_high=rate * 1.01,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        latency_ms=latency_ms,
        peak_rss_mb=300 + 900 / speed,
        artifact_mb=540 / speed,
        top1_agreement=top1,
        top1_low=top1 - (1 - top1) / 4,
        top1_high=top1 + (1 - top1) / 5,
        quality_gate="pass" if top1 > 0.96 else "fail",
    )


def _make_detail(document, row, first, measurement):
    outputs = []
    for index, prompt in enumerate(document["prompt_sets"]["prompts"]):
        differs = row.top1_agreement < 1 and index % 2 == 0
        text = prompt["source_output"]
        outputs.append(
            {"prompt": index, "text": text[:60] + "… or not" if differs else text, "tokens": 40}
        )
    return {
        "cell_id": row.cell_id,
        "meaning": {},
        "point": {},
        "group": f"{row.model}/{row.workload_label}",
        "baseline": first,
        "grid": row.workload == "grid",
        "measurement": measurement,
        "prompt_set": "prompts",
        "outputs": outputs,
    }


def _add_samples(samples, row, rng):
    started_s = 0.0
    for index, phase in enumerate(["warmup"] * 2 + ["timed"] * 6 + ["retaken"] + ["timed"] * 6):
        stretch = rng.gauss(1 if phase == "timed" else 1.4, 0.02)
        sample = {
            "cell_id": row.cell_id,
            "phase": phase,
            "round": index // 4,
            "batch": index % 4,
            "started_s": started_s,
            "sequences": row.batch_size,
            "prompt_tokens": int(row.prompt_tokens * row.batch_size),
            "output_tokens": int(row.new_tokens * row.batch_size),
            "latency_ms": row.latency_ms * stretch,
            "ttft_ms": row.ttft_ms * stretch,
            "tokens_per_s": row.tokens_per_s / stretch,
            "other_load": 0.8 if phase == "retaken" else 0.01,
            "disturbed": phase == "retaken",
        }
        started_s += sample["latency_ms"] / 1000
        for column, values in samples.items():
            values.append(sample.get(column))


def _mark_recommended(document, first, rng, noise):
    cells = document["cells"]
    places = range(first, len(cells))
    passing = [index for index in places if cells[index]["quality_gate"] == "pass"]
    best = max(passing, key=lambda index: cells[index]["tokens_per_s"])
    for index in places:
        cells[index]["speedup"] = cells[index]["tokens_per_s"] / cells[first]["tokens_per_s"]
        if index != best:
            cells[index]["why_not"] = "slower" if index in passing else "fails the quality gate"
    for index in sorted({first, best}):
        document["details"][index]["confirm_tokens_per_s"] = [
            cells[index]["tokens_per_s"] * math.exp(rng.gauss(0, noise)) for _ in range(5)
        ]
    cell = cells[best]
    cells[first]["baseline"] = cell["recommended"] = True
    if best != first:
        speedup = cell["speedup"]
        cell.update(
            confirmed_speedup=speedup,
            speedup_low=speedup * 0.96,
            speedup_high=speedup * 1.04,
            verdict="faster",
        )
    document["answers"].append(
        {
            "group": document["details"][best]["group"],
            "model": cell["model"],
            "workload": cell["workload_label"],
            "cell": best,
            "sentence": f"Use {cell['variant_label']}: {cell['speedup']:.1f}× the baseline.",
            "notes": ["These results are made up."],
            "artifact": "cache/artifact",
            "snippet": 'import engine\n\nmodel = engine.load("cache/artifact")\n',
        }
    )
