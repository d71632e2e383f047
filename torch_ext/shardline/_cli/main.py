"""Finds the subcommand, and turns its errors into one line."""

import argparse
import sys
from collections.abc import Sequence

from shardline._cli import checkpoint, plan, run
from shardline._version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="shardline")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    checkpoint.add_to(commands)
    plan.add_to(commands)
    run.add_to(commands)
    args = parser.parse_args(arguments)
    try:
        return int(args.run(args))
    except (OSError, ValueError) as error:
        print(f"shardline: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
