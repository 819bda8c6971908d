"""`gensweep tune`: search for the fastest variant that passes the gate, within a budget."""

import argparse
import re
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from gensweep.core.errors import UserError
from gensweep.core.formatting import escape_controls

if TYPE_CHECKING:
    from gensweep.config.sweep import Sweep

FLAGS = {"source": "model", "path": "prompts", "level": "quality"}
OBJECTIVES = ("latency", "throughput")
UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
DURATION = re.compile(r"(\d*\.?\d+) *(h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?) *")
MAX_BUDGET_S = 7 * 24 * 3600
NO_ANSWER_STATUS, INTERRUPTED_STATUS = 3, 128 + signal.SIGINT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    add = parser.add_argument
    add("--model", required=True, help="a Hub id or a directory")
    add("--prompts", required=True, type=Path, metavar="FILE", help="prompts like your real ones")
    add("--budget", default="10m", help="wall time, such as 90s, 10m (default) or 1h30m")
    add("--field", help="the field that holds the prompt, if the file has several")
    add("--max-new-tokens", default="64", metavar="N", help="default: 64")
    add("--objective", default="latency", choices=OBJECTIVES, help="throughput batches prompts")
    add("--quality", default="strict", metavar="LEVEL", help="strict (default) or balanced")
    add("--draft", metavar="MODEL", help="a smaller model with the same tokenizer, to speculate")
    add("--engine", nargs="+", default=[], help="search only these engines")
    add("--device", help="cpu, cuda or cuda:N; default: cuda if there is a GPU")
    add("--max-other-load", default="auto", metavar="CORES", help="as measure.max_other_load")
    add("--name", default="tune", help="results go to results/NAME/; default: tune")
    add("--trust-remote-code", action="store_true", help="run the code that the model ships")
    add("--allow-pickle", action="store_true", help="load .bin weights, if it has no others")
    parser.epilog = (
        "It writes the winner's report and its config, winner.yaml. The same command continues "
        f"the search. The exit status is {NO_ANSWER_STATUS} if no candidate has passed the gate."
    )


def parse_budget_s(text: str) -> float:
    """The seconds in a duration such as `90s` or `1h30m`."""
    duration = text.strip().lower()
    if not duration or DURATION.sub("", duration):
        raise UserError(f"--budget {text}: give a number and its unit, as in 90s, 10m or 1h30m.")
    parts = DURATION.findall(duration)
    seconds = sum(float(number) * UNIT_SECONDS[unit[0]] for number, unit in parts)
    if seconds > MAX_BUDGET_S:
        raise UserError(f"--budget {text}: the limit is {MAX_BUDGET_S // 3600}h.")
    return float(seconds)


def _build_config(args: argparse.Namespace) -> "Sweep":
    """The flags as a config. Its one variant holds only the device and the draft."""
    from gensweep.cli.config_template import build_dataset_settings
    from gensweep.config.candidates import get_default_device
    from gensweep.config.load import validate_flags
    from gensweep.core.machine import has_device

    trust = {"trust_remote_code": args.trust_remote_code, "allow_pickle": args.allow_pickle}
    variant: dict[str, object] = {"engine": "torch", "device": args.device or get_default_device()}
    workload = {"max_new_tokens": args.max_new_tokens, "objective": args.objective}
    data = {
        "name": args.name,
        "models": {Path(args.model).name or "model": {"source": args.model, **trust}},
        "datasets": {"prompts": build_dataset_settings(args.prompts, args.field, False)},
        "variants": {"searched": variant},
        "workloads": {"prompts": {"dataset": "prompts", **workload}},
        "measure": {"max_other_load": args.max_other_load},
        "quality": {"level": args.quality},
    }
    config = validate_flags(data, FLAGS)
    device = config.variants["searched"].device[0]
    if device == "mps" or not has_device(device):
        raise UserError(f"--device {args.device}: tune has no such device here. Use cpu.")
    if not args.draft:
        return config
    variant["speculate"] = {"draft": {"source": args.draft, **trust}}
    return validate_flags(data, {"source": "draft"})


def run_command(args: argparse.Namespace) -> int:
    """Search, and print the candidates and the answer, also after Ctrl-C."""
    start, budget_s = time.monotonic(), parse_budget_s(args.budget)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from gensweep.config.variant import ENGINE_SPELLINGS
    from gensweep.search.tune import Tuner, TuneRequest

    def print_progress(line: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        print(escape_controls(f"[{minutes}:{seconds:02}] {line}"), file=sys.stderr, flush=True)

    engines = tuple(ENGINE_SPELLINGS.get(name.lower(), name.lower()) for name in args.engine)
    try:
        tuner = Tuner(TuneRequest(_build_config(args), budget_s, start + budget_s, engines))
    except UserError as error:  # a prompt file's errors name config keys
        raise UserError(str(error).replace("`field:`", "--field")) from None
    try:
        tuner.run(print_progress)
        status = 0 if tuner.policy.select_answer() else NO_ANSWER_STATUS
    except KeyboardInterrupt:
        if not tuner.saved_answer:
            raise
        status = INTERRUPTED_STATUS
    print(escape_controls(tuner.render_summary()))
    return status
