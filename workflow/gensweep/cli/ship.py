"""`gensweep ship`: write a directory that runs the winner without gensweep."""

import argparse
import shlex
import sys
from pathlib import Path

from gensweep.core.formatting import escape_controls


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument("results", type=Path, help="a results directory, or its results.json")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty directory"
    )
    parser.add_argument("--workload", help="the winner of this workload, by its key or its label")
    parser.add_argument("--model", help="the winner among this model's cells")
    parser.add_argument("--cell", metavar="ID", help="this cell, even if it failed the gate")
    parser.add_argument(
        "--include-prompts",
        action="store_true",
        help="let --check use timed prompts, which the directory then holds",
    )
    parser.epilog = "The default is the `chosen` cell, or else the only `recommended` one."


def _print_status(message: str) -> None:
    print(escape_controls(message), file=sys.stderr, flush=True)


def run_command(args: argparse.Namespace) -> int:
    """Select the cell, and write its directory."""
    from gensweep.analysis.document import read_document
    from gensweep.ship.measured_cell import load_measured_cell
    from gensweep.ship.readme import describe_verdict
    from gensweep.ship.selection import select_cell
    from gensweep.ship.standalone.command import prepare_process
    from gensweep.ship.writer import check_output_directory, write_directory

    document = read_document(args.results)
    check_output_directory(args.output)
    index = select_cell(document, args.workload, args.model, args.cell)
    cell = load_measured_cell(args.results, document, index)
    names = ", ".join(cell.row[key] for key in ("model", "variant_label", "workload_label"))
    _print_status(f"Shipping cell {cell.row['cell_id']}: {names}. {describe_verdict(cell)}")
    prepare_process(cell.runner.target.setup.model.trust_remote_code)
    write_directory(document, cell, args.output, args.include_prompts, _print_status)
    command = shlex.join(["python", str(args.output / "run.py"), "--check"])
    print(f"Wrote {args.output}. Install its requirements as README.md says. Next: {command}")
    return 0
