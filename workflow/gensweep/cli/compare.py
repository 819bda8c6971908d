"""The arguments and output of `gensweep compare`."""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict, fields

from gensweep.analysis.compare.findings import EXIT_STATUS, Limits
from gensweep.analysis.document import read_document
from gensweep.core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", metavar="OLD", help="a results directory, results.json or history file"
    )
    parser.add_argument(
        "new", metavar="NEW", nargs="?", help="the same, for the sweep to be judged"
    )
    parser.add_argument(
        "--cells",
        action="append",
        default=[],
        metavar="COLUMN=VALUE",
        help="compare only such cells, as in engine=torch or recommended=true; may be repeated",
    )
    parser.add_argument(
        "--format", choices=("markdown", "json"), default="markdown", help="default: markdown"
    )
    statuses = sorted(f"{status} {outcome}" for outcome, status in EXIT_STATUS.items())
    gate = parser.add_argument_group(
        "limits", f"Any of these makes a CI gate, with exit status {', '.join(statuses)}."
    )
    gate.add_argument(
        "--fail-below",
        dest="min_speed_ratio",
        metavar="RATIO",
        type=_create_number_parser(
            lambda value: 0 < value <= 1, "a ratio above 0 and at most 1, such as 0.95"
        ),
        help="the least tokens/s, as NEW ÷ OLD; 0.95 allows a loss of 5%%",
    )
    growth = _create_number_parser(
        lambda value: 1 <= value < math.inf, "a ratio of at least 1, such as 1.1"
    )
    gate.add_argument(
        "--fail-ttft-above",
        dest="max_ttft_ratio",
        metavar="RATIO",
        type=growth,
        help="the longest first-token time, as NEW ÷ OLD; 1.1 allows 10%% more",
    )
    gate.add_argument(
        "--fail-latency-above",
        dest="max_latency_ratio",
        metavar="RATIO",
        type=growth,
        help="the longest time for a whole request, as NEW ÷ OLD",
    )
    gate.add_argument(
        "--fail-slower",
        action="store_true",
        help="with one sweep alone: fail if a variant is confirmed slower than its baseline",
    )
    gate.add_argument(
        "--fail-memory-above",
        dest="max_memory_ratio",
        metavar="RATIO",
        type=growth,
        help="the most peak memory, resident and on the device, as NEW ÷ OLD",
    )
    gate.add_argument(
        "--fail-quality-drop",
        dest="max_quality_drop",
        metavar="SHARE",
        type=_create_number_parser(
            lambda value: 0 <= value < 1, "a share from 0 to below 1, such as 0.01"
        ),
        help="the largest fall in top-1 agreement and task score, and share of changed outputs",
    )


def run_command(args: argparse.Namespace) -> int:
    """Print the comparison, and return the exit status."""
    # scipy is slow to import, and every gensweep command imports this module.
    from gensweep.analysis.compare.sweeps import compare_sweeps
    from gensweep.analysis.compare.variants import compare_variants
    from gensweep.report.comparison import render_comparison

    limits = Limits(**{limit.name: getattr(args, limit.name) for limit in fields(Limits)})
    if args.new and not args.fail_slower:
        documents = read_document(args.old), read_document(args.new)
        comparison = compare_sweeps(*documents, limits, args.cells)
    elif args.fail_slower and not args.new and limits == Limits():
        comparison = compare_variants(read_document(args.old), args.cells)
    else:
        raise UserError(
            "name two sweeps, OLD and NEW; or one, with --fail-slower as its only limit."
        )
    if args.format == "json":
        print(json.dumps(asdict(comparison), indent=2))
    else:
        print(render_comparison(comparison), end="")
    return comparison.exit_status


def _create_number_parser(
    is_valid: Callable[[float], bool], requested: str
) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not is_valid(value):
            raise argparse.ArgumentTypeError(f"{text!r} is not {requested}")
        return value

    return parse
