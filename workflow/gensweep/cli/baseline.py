"""`gensweep baseline`: write a sweep's results in a form that is safe to commit."""

import argparse
from pathlib import Path

from gensweep.core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument("results", type=Path, help="a results directory, or a results.json file")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("baseline.json"), help="default: baseline.json"
    )
    parser.epilog = "Digests replace prompts, references, outputs, the config and absolute paths."


def run_command(args: argparse.Namespace) -> int:
    """Write the baseline. Only an earlier baseline is ever replaced."""
    from pydantic_core import to_json

    from gensweep.analysis.document import read_document
    from gensweep.analysis.redaction import redact_document
    from gensweep.store.cache import write_atomically

    document = redact_document(read_document(args.results))
    if args.output.exists() and not read_document(args.output).get("redacted"):
        raise UserError(f"{args.output} holds a sweep's full results. Choose another --output.")
    write_atomically(args.output, to_json(document))
    print(f"Wrote {args.output}. Next: gensweep compare {args.output} {args.results}")
    return 0
