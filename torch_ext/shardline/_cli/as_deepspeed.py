"""`shardline as-deepspeed`: any command, with Shardline for `import deepspeed`."""

import argparse
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from shardline._alias import environment

_EXAMPLE = "example: shardline as-deepspeed accelerate launch --use_deepspeed train.py"


def add_to(commands: Any) -> None:
    text = "runs a command, and its children, with Shardline in place of DeepSpeed"
    parser = commands.add_parser("as-deepspeed", help=text, description=text, epilog=_EXAMPLE)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a program and its arguments")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    command = args.command[args.command[:1] == ["--"] :]
    if not command or not command[0]:
        raise ValueError(f"as-deepspeed needs a command; {_EXAMPLE}")
    try:
        become(command, environment.variables(os.environ))
    except OSError as error:
        hint = ". Put `python` before a script" if command[0].endswith(".py") else ""
        print(f"shardline: cannot run {command[0]!r}: {error.strerror}{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # As a shell does.


def become(command: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Replaces this process, so that the command itself gets signals and gives the exit code."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), {**os.environ, **variables})
