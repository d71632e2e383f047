"""Hands commands over to the program that needs no Python."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardline._util.paths import expand

_PROGRAM = Path(__file__).parents[1] / "_bin/shardline"
_SUMMARIES: dict[tuple[str, ...], str] = {
    ("checkpoint", "inspect"): "say what a checkpoint holds; --json lists its tensors",
    ("checkpoint", "verify"): "check every byte of a checkpoint",
    ("bench", "comm"): "measure collectives through this host's shared memory",
    ("bench", "aio"): "measure a disk, and find its best `aio` settings",
    ("bench", "optimizer"): "measure the fused AdamW update",
}


def _list_in(commands: Any, group: str) -> None:
    """Only for the group's --help. `run` takes them before anything is parsed."""
    for (parent, name), summary in _SUMMARIES.items():
        if parent == group:
            commands.add_parser(name, help=summary)


def add_group(commands: Any, name: str, summary: str, example: str) -> Any:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=summary, epilog=f"example: shardline {name} {example}"
    )
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    _list_in(actions, name)
    return actions


def has(arguments: Sequence[str]) -> bool:
    if tuple(arguments[:1]) == ("doctor",):
        return "--train" not in arguments
    return tuple(arguments[:2]) in _SUMMARIES


def run(arguments: Sequence[str]) -> int:
    own = _torchs_nccl() if arguments[0] == "doctor" else []
    command = [os.fspath(_PROGRAM), arguments[0], *own, *map(_expanded, arguments[1:])]
    code = subprocess.run(command, check=False).returncode
    return 128 - code if code < 0 else code


def _expanded(argument: str) -> str:
    flag, equals, value = argument.partition("=") if argument[:2] == "--" else ("", "", argument)
    return flag + equals + expand(value)


def _torchs_nccl() -> list[str]:
    """Where PyPI's and conda's torch keep it."""
    places = [Path(entry, "nvidia/nccl/lib") for entry in sys.path] + [Path(sys.prefix, "lib")]
    found = [path for place in places if (path := place / "libnccl.so.2").exists()]
    return [f"--nccl={path}" for path in found[:1]]
