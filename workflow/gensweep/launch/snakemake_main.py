"""Snakemake's own command, without the line that it prints before any logger exists."""

import io
import sys
from contextlib import redirect_stderr

from snakemake.cli import args_to_api, parse_args
from snakemake.exceptions import print_exception

if __name__ == "__main__":
    try:
        with redirect_stderr(captured := io.StringIO()):
            parser, arguments = parse_args(None)
    except SystemExit:
        print(captured.getvalue().rpartition(": error: ")[2], end="", file=sys.stderr)
        raise
    except Exception as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    try:
        sys.exit(0 if args_to_api(arguments, parser) else 1)
    except Exception as error:
        print_exception(error)
        sys.exit(1)
