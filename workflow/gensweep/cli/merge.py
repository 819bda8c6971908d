"""`gensweep merge`: one table and report from several machines' or runs' results."""

import argparse
import math
import sys
from pathlib import Path
from typing import get_args

from gensweep.analysis.document import Document, ObjectiveName, read_document
from gensweep.core.errors import UserError, suggest_choice


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument(
        "results", type=Path, nargs="+", help="results directories, or results.json files"
    )
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="where the results go"
    )
    parser.add_argument(
        "--price",
        type=_parse_price,
        action="append",
        default=[],
        metavar="RESULTS=PRICE",
        help="the price per hour of a run whose config had none; may be repeated",
    )
    parser.add_argument(
        "--objective", choices=get_args(ObjectiveName), help="default: each workload's own"
    )
    parser.epilog = (
        "Each run keeps its own answers and price_per_hour, and one cell per workload point is "
        "chosen over them all. Timings of different runs are unpaired."
    )


def _parse_price(argument: str) -> tuple[Path, float]:
    path, _, text = argument.rpartition("=")
    try:
        if path and 0 < float(text) < math.inf:
            return Path(path), float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{argument!r} should look like results/large=1.20")


def _locate_results(path: Path) -> Path:
    return (path / "results.json" if path.is_dir() else path).resolve()


def _name_runs(files: list[Path]) -> list[str]:
    """The last component of their paths in which all differ, or else their numbers."""
    paths = [file.parent if file.name == "results.json" else file.with_suffix("") for file in files]
    components = zip(*(reversed(path.parts) for path in paths), strict=False)
    distinct = (names for names in components if len(set(names)) == len(paths))
    return list(next(distinct, [f"{path.name}-{n}" for n, path in enumerate(paths, 1)]))


def _read_run(path: Path) -> Document:
    document = read_document(path)
    if document.get("redacted"):
        raise UserError(
            f"{path} is from `gensweep baseline`, and has no config. Name full results."
        )
    if "runs" in document:
        raise UserError(f"{path} is already merged. Name the results that it was made from.")
    return document


def _check_output_directory(directory: Path) -> None:
    """Only an earlier merge is ever replaced."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        file = directory / "results.json"
        if not file.is_file() or "runs" not in read_document(file):
            raise UserError(f"{directory} is not an empty directory. Choose another --output.")


def run_command(args: argparse.Namespace) -> int:
    """Write the merged files, and show the answers."""
    from gensweep.analysis.files import write_results
    from gensweep.analysis.merge import merge_documents, set_price
    from gensweep.report.html import render_html
    from gensweep.report.markdown import render_markdown
    from gensweep.report.terminal import print_summary
    from gensweep.store.cache import write_atomically

    documents = {_locate_results(path): _read_run(path) for path in args.results}
    if len(documents) < max(2, len(args.results)):
        raise UserError("merge takes two or more different results. Name each of them once.")
    for path, price in args.price:
        if (file := _locate_results(path)) not in documents:
            hint = suggest_choice(path, map(str, args.results))
            raise UserError(f"--price names {path}, which is not among the results. {hint}")
        try:
            set_price(documents[file], price)
        except UserError as error:
            raise UserError(f"--price {path}: {error}") from None
    _check_output_directory(args.output)
    runs = dict(zip(_name_runs(list(documents)), documents.values(), strict=True))
    merged = merge_documents(runs, args.output.resolve().name, args.objective)
    write_results(merged, args.output)
    write_atomically(args.output / "report.html", render_html(merged).encode())
    write_atomically(args.output / "summary.md", render_markdown(merged).encode())
    print_summary(merged, args.output, sys.stdout)
    return 0
