"""`python -m gensweep`."""

import sys

from gensweep.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
