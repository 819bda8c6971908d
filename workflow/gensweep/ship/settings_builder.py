"""From a measured cell to a shipped directory's settings."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gensweep.runtime.server_worker import CONTEXT_STEP, TAG_TOKENS
from gensweep.servers import LAUNCHERS
from gensweep.ship.measured_cell import MeasuredCell
from gensweep.ship.standalone.settings import (
    ModelSettings,
    PromptSettings,
    RefreshSettings,
    ServerSettings,
    Settings,
    SpeculationSettings,
)
from gensweep.specs.servers import LaunchedServer


def build_settings(
    cell: MeasuredCell, model: ModelSettings, draft: ModelSettings | None, refresh: RefreshSettings
) -> Settings:
    """`model`, `draft` and `refresh` say where the copies are."""
    trial, timing, speculation = cell.trial, cell.timing, None
    if one := cell.runner.speculation:
        speculation = SpeculationSettings(draft, one.max_draft, one.ngram, one.assisted)
    outputs = [*timing.outputs, *timing.other_outputs]
    return Settings(
        cell_id=cell.row["cell_id"],
        machine=timing.machine,
        gpu=timing.gpu,
        prompts=build_prompt_settings(cell),
        decoding=replace(trial.decoding, force_length=False),
        stop=trial.stop,
        max_total_tokens=trial.max_total_tokens,
        longest_output_tokens=max(len(output.tokens) for output in outputs),
        batch_size=trial.batch_size,
        model=model,
        speculation=speculation,
        server=_build_server_settings(cell),
        refresh=refresh,
    )


def build_prompt_settings(cell: MeasuredCell) -> PromptSettings:
    """What turns a text or a record into the prompt that the sweep would have made of it."""
    dataset = cell.dataset if cell.records else {}  # a grid cuts the dataset's text as it is
    systems = [
        record.messages[0]["content"] if record.messages[0]["role"] == "system" else None
        for record in cell.records
    ]
    has_system = bool(dataset.get("system") or dataset.get("system_file"))
    has_schema = any(record.shorten for record in cell.records)
    template, field = dataset.get("template"), dataset.get("field")
    values: dict[str, list[Any]] = {
        "system": [] if has_system else systems,
        "tools": [record.tools for record in cell.records],
    }
    return PromptSettings(
        system=systems[0] if has_system else None,
        template=template,
        prompt_field=field,
        default_fields={
            name: one[0]
            for name, one in values.items()
            if len(one) > 1 and one[0] and one.count(one[0]) == len(one)
        },
        has_schema=has_schema,
        chat_template=cell.prompt_set.chat_template,
        chat_template_kwargs=cell.prompt_set.template_kwargs,
        max_input_tokens=cell.prompt_set.max_input_tokens,
    )


def _build_server_settings(cell: MeasuredCell) -> ServerSettings | None:
    trial, target = cell.trial, cell.runner.server
    if not target:
        return None
    if isinstance(target, LaunchedServer):
        target = replace(target, program=Path(target.program).name)
    longest = max(len(prompt.tokens) for prompt in cell.prompts) + trial.decoding.max_new_tokens
    context_tokens = -(-(longest + TAG_TOKENS) // CONTEXT_STEP) * CONTEXT_STEP
    concurrency = trial.batch_size
    if trial.load:  # at a request rate, Little's law gives the requests in flight
        in_flight = (cell.row["requests_per_s"] or 0) * (cell.row["latency_ms"] or 0) / 1000
        concurrency = int(cell.row["concurrency"] or max(1, round(in_flight)))
    return ServerSettings(
        target=target,
        context_tokens=min(context_tokens, cell.runner.target.setup.model.context or 2**31),
        concurrency=concurrency,
        disable_cache=LAUNCHERS[target.launcher].can_disable_cache and not trial.load,
        json_schema=trial.json_schema,
    )
