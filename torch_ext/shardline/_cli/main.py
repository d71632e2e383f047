"""Finds the subcommand, and turns its errors into one line."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from shardline._cli import as_deepspeed, bench, checkpoint, doctor, native, plan, rendezvous, run
from shardline._util.paths import expand
from shardline._version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"shardline: {message}; see --help\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="shardline", epilog="example: shardline doctor")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (doctor, bench, checkpoint, plan, run, rendezvous, as_deepspeed):
        command.add_to(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0].startswith("--local_rank="):  # From `shardline run --module`.
        arguments = arguments[1:]
    try:
        if native.has(arguments):
            return native.run(arguments)
        args = make_parser().parse_args(arguments)
        paths = {name: value for name, value in vars(args).items() if isinstance(value, Path)}
        vars(args).update({name: Path(expand(path)) for name, path in paths.items()})
        return int(args.run(args))
    except (OSError, ValueError, RuntimeError, subprocess.TimeoutExpired) as error:
        print(f"shardline: {' '.join(str(error).split())}", file=sys.stderr)
        return 2 if isinstance(error, OSError | ValueError) else 1
    except KeyboardInterrupt:
        return 130
