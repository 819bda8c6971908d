"""`python -m benchmarks [NAME...]`: run benchmarks on a quiet machine, and print their lines."""

import argparse
from importlib import import_module

from benchmarks.harness import Skipped
from gensweep.core.machine import get_machine

NAMES = (
    "answer_time",
    "best_variant",
    "overhead",
    "identical",
    "sweep_time",
    "rollouts",
    "speculation",
    "tune",
    "ship",
    "refresh",
    "load_client",
    "scale",
    "stages",
    "gpu",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"any of {', '.join(NAMES)}; NAME:PART runs a part"
    )
    print(get_machine().hardware)
    for choice in parser.parse_args().names or NAMES:
        name, *parts = choice.split(":")
        try:
            import_module(f"benchmarks.{name}").main(*parts)
        except Skipped as reason:
            print(f"{name}: skipped: {reason}")


if __name__ == "__main__":
    main()
