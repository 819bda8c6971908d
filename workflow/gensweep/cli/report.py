"""`gensweep report`: write the HTML report of existing results."""

import argparse
from pathlib import Path

from gensweep.core.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument("results", type=Path, help="a results directory, or a results.json file")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: report.html, or report-no-texts.html, beside results.json",
    )
    parser.add_argument(
        "--no-texts",
        action="store_true",
        help="leave out prompts, references, outputs, error messages and the config",
    )


def run_command(args: argparse.Namespace) -> int:
    """Write the page. Only an HTML file is ever replaced."""
    from gensweep.analysis.document import read_document
    from gensweep.report.html import render_html
    from gensweep.store.cache import write_atomically

    document = read_document(args.results)
    is_sweep_file = args.results.is_dir() or args.results.name == "results.json"
    stem = "report" if is_sweep_file else args.results.stem
    directory = args.results if args.results.is_dir() else args.results.parent
    output = args.output or directory / f"{stem}{'-no-texts' * args.no_texts}.html"
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        raise UserError(f"--output is {output}. Name a file that ends in .html.")
    page = render_html(document, include_texts=not args.no_texts)
    try:
        write_atomically(output, page.encode())
    except OSError as error:
        raise UserError(f"{output}: {error.strerror}. Choose another --output.") from None
    print(f"Wrote {output}.")
    return 0
