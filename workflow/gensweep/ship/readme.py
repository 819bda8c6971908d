"""A shipped directory's README.md."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from typing import Any

from gensweep.analysis.document import Document
from gensweep.core.formatting import format_interval, format_number, format_percent
from gensweep.core.variables import get_runtime_variables
from gensweep.engines.base import Decoding
from gensweep.report.markdown_syntax import (
    escape_markdown,
    render_bullets,
    render_code_block,
    render_table,
)
from gensweep.runtime.builder import LLAMA_CPP
from gensweep.servers import LAUNCHERS
from gensweep.ship.measured_cell import MeasuredCell
from gensweep.ship.requirements import REQUIREMENTS, Requirements
from gensweep.ship.standalone.generator import is_endpoint
from gensweep.ship.standalone.prompts import list_template_fields
from gensweep.ship.standalone.settings import EXPORT_ENVIRONMENT, EXPORT_REQUIREMENTS, Settings
from gensweep.specs.servers import Endpoint

FIGURES: dict[str, tuple[str, Callable[[float], str]]] = {  # by column: its title and its format
    "tokens_per_s": ("Tokens/s", format_number),
    "requests_per_s": ("Requests/s", format_number),
    "refresh_s": ("Refresh, s", format_number),
    "amortized_tokens_per_s": ("Tokens/s with refreshes", format_number),
    "concurrency": ("Concurrent users", "{:g}".format),
    "ttft_ms": ("Time to first token, ms", format_number),
    "latency_ms": ("Latency, ms", format_number),
    "peak_rss_mb": ("Peak memory, MB", format_number),
    "peak_vram_mb": ("Peak GPU memory, MB", format_number),
    "cost_per_1k_requests": ("Cost per 1,000 requests", format_number),
    "task_score": ("Task score", format_number),
    "top1_agreement": ("Top-1 agreement with the source model", format_percent),
    "logprob_error_mean": ("Mean log-probability error", "{:.2g}".format),
    "logprob_error_max": ("Largest log-probability error", "{:.2g}".format),
}
GATE_VERDICTS = {
    "pass": "It passed the quality gate on {hardware}.",
    "fail": "It FAILED the quality gate on {hardware}.",
    "unclear": "Its quality verdict on {hardware} is unclear: the gate lacked evidence.",
    None: "It was timed on {hardware}, and its quality was not checked.",
}


def describe_verdict(cell: MeasuredCell) -> str:
    """The gate's verdict, with the processor for which it holds."""
    hardware = cell.timing.gpu or cell.timing.machine.processor
    hardware = "the endpoint" if isinstance(cell.runner.server, Endpoint) else hardware
    return GATE_VERDICTS[cell.row["quality_gate"]].format(hardware=hardware)


def build_install_commands(cell: MeasuredCell, name: str, requirements: Requirements) -> list[str]:
    """The commands that install the requirements file `name`, in a new environment if need be."""
    options, is_export = [], name == EXPORT_REQUIREMENTS
    if requirements.torch_backend:
        options.append(f"--torch-backend={requirements.torch_backend}")
    if cell.build and cell.build.cmake_arguments and not is_export:
        arguments = ";".join(cell.build.cmake_arguments)
        options.append(f"--config-settings-package={LLAMA_CPP}:cmake.args={arguments}")
    environment = EXPORT_ENVIRONMENT if is_export else ".venv"
    create = ["uv", "venv", "--no-project", f"--python={requirements.python_version}", environment]
    install = ["uv", "pip", "install", f"--python={environment}", "-r", name, *options]
    return list(
        map(shlex.join, [create, install] if is_export or name == REQUIREMENTS else [install])
    )


def render_readme(
    document: Document,
    cell: MeasuredCell,
    settings: Settings,
    requirements: dict[str, Requirements],
    serve_script: str | None,
    has_user_prompts: bool,
) -> str:
    """What the directory runs, how to run it, and what was measured."""
    row, fields = cell.row, list_template_fields(settings.prompts)
    prompt = dict.fromkeys(fields, "...") if len(fields) > 1 else "some text"
    command = f"python run.py {shlex.quote(str(prompt))}"
    if isinstance(prompt, dict):
        command = f"echo {shlex.quote(json.dumps(prompt))} | python run.py --jsonl -"
    installs = {name: build_install_commands(cell, name, one) for name, one in requirements.items()}
    commands = [*installs.pop(REQUIREMENTS), ". .venv/bin/activate"]
    code = f"from run import generate\n\nreplies = generate([{json.dumps(prompt)}])"
    origin = (
        "prompts of the sweep, which check.json holds" if has_user_prompts else "built-in prompts"
    )
    parts = [
        f"# {escape_markdown(row['model'])} on {escape_markdown(row['variant_label'])}",
        escape_markdown(
            f"gensweep wrote this directory from its results '{document['name']}': cell "
            f"{row['cell_id']}, workload '{row['workload_label']}'. {describe_verdict(cell)}"
        ),
        "## Run",
        render_code_block("\n".join([*commands, command, "python run.py --check"]), "sh"),
        render_code_block(code, "python"),
        f"`--check` compares outputs on {origin} with those that were recorded, and reports this "
        "machine's speed. Run it on every new kind of processor, since quantized kernels round "
        "differently between them. `python run.py --help` lists the other options.",
    ]
    if settings.decoding.logprobs:
        parts.append(
            "Each reply has `prompt_ids`, `token_ids` and `logprobs`. Those are "
            "log softmax(logits ÷ temperature), before top_k and top_p."
        )
    if settings.refresh.base:
        parts += [
            "## Refresh",
            "`run.refresh(adapter_path)` gives later `generate` calls the weights of a new peft "
            "adapter, in place of the last one's. It changes no file, and needs more packages:",
            render_code_block("\n".join(chain(*installs.values())), "sh"),
        ]
    if serve_script:
        parts += [
            "## Server",
            "run.py starts the server on a free loopback port, and stops it on exit. To keep one "
            "running, use `sh serve.sh 8080`, and `python run.py --url http://127.0.0.1:8080/v1` "
            "or any OpenAI client. The script runs:",
            render_code_block(serve_script.rpartition("\nexport ")[2].partition("\n")[2], "sh"),
        ]
    parts += [
        "## Measured",
        render_table(["Figure", "Value", "95% interval"], _list_figures(row)),
        "## Settings",
        render_table(["Setting", "Value"], _list_settings(document, cell, settings)),
        "settings.json has the decoding settings, the system prompt and the prompt template. "
        "run.py and lib/ are copies of gensweep's code, under the Apache License 2.0.",
    ]
    if notes := list_notes(cell, settings):
        parts += ["## Notes", render_bullets(notes)]
    return "\n\n".join(parts) + "\n"


def _list_figures(row: dict[str, Any]) -> list[list[str]]:
    figures = []
    for column, (title, format_value) in FIGURES.items():
        if row.get(column) is not None:
            stem = column.removesuffix("_agreement")
            interval = format_interval(
                row.get(f"{stem}_low"), row.get(f"{stem}_high"), format_value
            )
            figures.append([title, format_value(row[column]), interval])
    return figures


def _list_settings(document: Document, cell: MeasuredCell, settings: Settings) -> list[list[Any]]:
    row, model = cell.row, document["models"][cell.row["model"]]
    defaults = asdict(Decoding(0)) | {"seed": settings.decoding.seed}
    decoding = [f"{k}={v}" for k, v in asdict(settings.decoding).items() if v != defaults.get(k)]
    # A local model's directory says nothing on another machine.
    source, adapter = (
        name and (name.rpartition("/")[2] if name.startswith("/") else name)
        for name in (model["source"], model.get("adapter"))
    )
    values = {
        "Model": " at ".join(filter(None, [source, model.get("revision")])),
        "Adapter": adapter,
        "Engine": row["engine"],
        "Precision": row["scheme"] or row["precision"],
        "Speculation": row["speculate"],
        "Decoding": ", ".join(["greedy"] * settings.decoding.is_greedy + decoding),
        "Stop strings": ", ".join(map(json.dumps, settings.stop)),
        "Batch size": settings.batch_size,
        "Threads": row["threads"],
        "Mean prompt and output tokens": " and ".join(
            format_number(row[column]) for column in ("prompt_tokens", "new_tokens")
        ),
        "Hardware": None if is_endpoint(settings) else row["hardware"],
        "Versions": row["versions"],
        "Measured at": row["measured_at"],
    }
    return [[name, value] for name, value in values.items() if value]


def list_notes(cell: MeasuredCell, settings: Settings) -> list[str]:
    """Where the directory differs from what was timed, and what it needs beyond its own files."""
    notes = []
    if not cell.row["recommended"] and cell.row["why_not"]:
        notes.append(f"The sweep did not recommend this cell: {cell.row['why_not'].rstrip('.')}.")
    if cell.row["disturbed"]:
        notes.append("Other load disturbed the timing, so the speed may be understated.")
    if cell.trial.decoding.force_length:
        notes.append("Timed outputs had an exact length. Replies here end at end-of-sequence.")
    if cell.runner.adapter and settings.refresh.refusal:
        notes.append(f"`refresh` is unavailable: {settings.refresh.refusal}.")
    if settings.stop and not settings.server:
        notes.append(
            "A stop string that spans several tokens is found only after the engine's call, so "
            "replies that end with one take longer than the measured figures say."
        )
    if target := cell.runner.server:
        if isinstance(target, Endpoint):
            notes.append(f"This directory is a client of {target.url}, and holds no weights.")
        elif target.command:
            notes.append("The server's own program and files are not copied.")
        elif not LAUNCHERS[target.launcher].packages:
            notes.append(f"Put {target.launcher} on PATH. Version {target.version} was measured.")
    if variables := sorted(get_runtime_variables()):
        notes.append(
            f"These variables can change speed or rounding, and were set when this directory was "
            f"written: {', '.join(variables)}."
        )
    return notes
