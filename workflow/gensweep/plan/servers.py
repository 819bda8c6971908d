"""Planning a cell whose target is a server."""

import json
import os
from collections import Counter
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from gensweep.config.dataset import Dataset
from gensweep.config.sweep import Measure, Sweep
from gensweep.config.workload import SEARCH
from gensweep.core.errors import UserError
from gensweep.data.sampling import sample_dataset
from gensweep.engines.base import Decoding
from gensweep.measure.load import PILOT_REQUESTS, count_timed_requests
from gensweep.measure.load_limits import LOAD_COLUMNS, count_required_requests
from gensweep.measure.rounds import ROUNDS
from gensweep.plan.points import Point
from gensweep.servers import LAUNCHERS
from gensweep.specs.cells import CellMetadata, Load
from gensweep.specs.servers import Endpoint, LaunchedServer
from gensweep.specs.targets import Runner

SERVER_KEYS = ("concurrency", "request_rate", "json_schema")  # of a workload
ENDPOINT_REPEATS = 5  # in place of `auto`, whose number of requests is not known ahead
TYPICAL_CAPACITY, TYPICAL_SEARCH_RUNS = 16, 8
TYPICAL_QUALITY_REQUESTS = 30


@cache
def _find_program(launcher: str, python: str | None) -> tuple[str, str]:
    return LAUNCHERS[launcher].find_program(python)


def plan_server(variant: Point) -> LaunchedServer | Endpoint:
    """Raises UserError if the server's program is not installed."""
    name, served_model, api = variant["engine"], variant["served_model"], variant["api"]
    if variant["url"]:
        if (variable := variant["api_key_env"]) and not os.environ.get(variable):
            # Not shown, because it may be the key itself.
            raise UserError(
                f"variants.{variant.name}.api_key_env names a variable that is not set. Export it."
            )
        return Endpoint(variant["url"], served_model, variant["api_key_env"], api)
    program, version = _find_program(name, variant["python"])
    settings = variant["precision"], variant.options, variant["command"], api, served_model
    return LaunchedServer(name, program, version, *settings)


def plan_load(
    workload: Point, constraints: dict[str, float], request_count: int | None
) -> Load | None:
    """None for a workload of static batches."""
    for kind in ("concurrency", "request_rate"):
        if value := workload[kind]:
            limits = {key: limit for key, limit in constraints.items() if key in LOAD_COLUMNS}
            required = count_required_requests(limits, miss_count=0)
            if limits and request_count and request_count < required:
                raise UserError(
                    f"measure.requests = {request_count} cannot test the constraints of "
                    f"workloads.{workload.name}. Raise it to {required} or more, or remove it."
                )
            return Load(kind, None if value == SEARCH else value, limits)
    return None


def select_objective(workload: Point, config: Sweep) -> str:
    """The column by which the workload point's cells are ranked."""
    prices = {one.price_per_hour or config.price_per_hour for one in config.variants.values()}
    is_fixed_rate = workload["request_rate"] not in (None, SEARCH)
    # At a fixed request rate, servers of one price cost the same.
    if config.workloads[workload.name].objective == "cost" and (
        len(prices) > 1 or not is_fixed_rate
    ):
        return "cost_per_1k_requests"
    if SEARCH in (workload["concurrency"], workload["request_rate"]):
        return "concurrency" if workload["concurrency"] else "request_rate"
    if workload["refresh_every"]:
        return "amortized_tokens_per_s"
    return "latency_ms" if workload["request_rate"] else "tokens_per_s"


@cache
def read_json_schema(file: Path) -> dict[str, Any]:
    """Raises UserError unless the file holds a valid JSON Schema."""
    from jsonschema import SchemaError, validators

    try:
        schema = json.loads(file.read_bytes())
        validators.validator_for(schema).check_schema(schema)
        return dict(schema)
    except (OSError, ValueError, TypeError, SchemaError) as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"json_schema: {file} is not a JSON Schema: {cause}.") from None


def get_server_refusal(runner: Runner, decoding: Decoding, workload: Point) -> str | None:
    """Why the runner cannot do this workload point, as far as it concerns servers."""
    server = runner.server
    if server is None:
        keys = [key for key in SERVER_KEYS if workload[key]]
        return f"{keys[0]} needs a server, such as llama-server" if keys else None
    name = server.launcher
    if decoding.logprobs:
        return f"{name}: logprobs needs an engine, as servers define them in different ways"
    launcher, precision = LAUNCHERS[name], getattr(server, "precision", None)
    if launcher.precisions and precision not in launcher.precisions:
        return f"{name} has no {precision}. It has {', '.join(launcher.precisions)}"
    if workload["json_schema"] and not launcher.has_json_schema:
        return f"{name} has no json_schema"
    setup = replace(runner.target.setup, options=getattr(server, "options", {}))
    has_messages = not workload["prompt_tokens"] and workload["chat_template"] is not False
    reason = launcher.refuses(setup, decoding, has_messages)
    return reason and f"{name}: {reason}"


def bound_measure(measure: Measure, runner: Runner) -> Measure:
    """An endpoint's requests may cost money, so their number is fixed ahead."""
    if not isinstance(runner.server, Endpoint):
        return measure
    fixed = {"repeats": measure.repeats or ENDPOINT_REPEATS, "warmup": measure.warmup or 0}
    return measure.model_copy(update=fixed | {"min_seconds": 0})


def _count_records(dataset: Dataset) -> int:
    return dataset.select_timed().sample or len(sample_dataset(dataset).records)


def estimate_endpoint_requests(config: Sweep, cells: list[CellMetadata]) -> Counter[str]:
    """By URL. Raises UserError past measure.max_endpoint_requests."""
    counts: Counter[str] = Counter()
    scorings: set[Path] = set()
    for one in cells:
        server, trial = one.cell.runner.server, one.cell.trial
        if not isinstance(server, Endpoint) or not trial:
            continue
        dataset = None if trial.is_grid else config.datasets[one.point["dataset"]]
        prompts = _count_records(dataset) if dataset else 1
        count = max(prompts * trial.samples_per_prompt, trial.batch_size)
        if load := trial.load:
            value = load.value or TYPICAL_CAPACITY
            margins = 2 * int(value) + 4
            short = max(PILOT_REQUESTS, int(value)) + margins
            count += count_timed_requests(load, int(value), True, config.measure.requests) + margins
            count += short * (ROUNDS * config.confirm + TYPICAL_SEARCH_RUNS * (not load.value))
        else:
            per_round = 3 * min(count, 4 * trial.batch_size)
            count *= 1 + (config.measure.repeats or ENDPOINT_REPEATS)
            count += per_round * ROUNDS * config.confirm
        if dataset and (untimed := one.cell.untimed) and untimed.timing not in scorings:
            scorings.add(untimed.timing)
            count += ((dataset.score_sample or 0) - prompts) * trial.samples_per_prompt
        counts[server.url] += count + TYPICAL_QUALITY_REQUESTS * bool(one.cell.quality)
    for url, count in counts.items():
        if count > config.measure.max_endpoint_requests:
            raise UserError(
                f"this sweep would send about {count:,} requests to {url}. Shorten it, or raise "
                f"measure.max_endpoint_requests ({config.measure.max_endpoint_requests:,})."
            )
    return counts
