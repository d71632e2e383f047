"""`shardline checkpoint export` and `import`."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint.deepspeed_import import Conversion
from shardline._checkpoint.export import export
from shardline._checkpoint.open_checkpoint import OpenCheckpoint
from shardline._cli import native

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PATH = "a checkpoint's directory, or the one above it with the file `latest`"

# For --json, and in words.
_Result = tuple[dict[str, Any], str]


def add_to(commands: Any) -> None:
    summary = "inspect, verify, export or import a checkpoint"
    actions = native.add_group(commands, "checkpoint", summary, "verify runs/gpt")

    def add(name: str, action: Callable[[Any], _Result], summary: str, example: str) -> Any:
        epilog = f"example: shardline checkpoint {name} {example}"
        own = actions.add_parser(name, help=summary, description=summary, epilog=epilog)
        own.set_defaults(run=_run, action=action)
        own.add_argument("path", type=Path, help=_PATH)
        own.add_argument("--json", action="store_true", help="print the result as JSON")
        return own.add_argument

    argument = add("export", _export, "write the weights for from_pretrained", "runs/gpt model")
    argument("output", type=Path, help="a directory for model.safetensors and config.json")
    argument("--dtype", choices=_DTYPES, help="of floating-point tensors; default: as trained")
    argument = add("import", _import, "convert DeepSpeed's ZeRO checkpoint", "old_run new_run")
    argument("output", type=Path, help="the directory to give to load_checkpoint")
    argument("--tag", help="default: the tag that it has")


def _run(args: argparse.Namespace) -> int:
    facts, text = args.action(args)
    print(json.dumps(facts, indent=1) if args.json else text)
    return 0


def _progress(doing: str) -> Callable[[float], None]:
    shown = time.monotonic()

    def show(part: float) -> None:
        nonlocal shown
        if time.monotonic() - shown >= 5:
            shown = time.monotonic()
            print(f"{doing}: {part:.0%}", file=sys.stderr)

    return show


def _export(args: argparse.Namespace) -> _Result:
    checkpoint = OpenCheckpoint.open(args.path)
    paths = export(checkpoint, args.output, _DTYPES.get(args.dtype), _progress("exporting"))
    files, excluded = list(map(str, paths)), checkpoint.common.get("excluded", [])
    lacks = f", without the {len(excluded)} frozen weight(s) that were not saved" * bool(excluded)
    return {"files": files, "excluded": excluded}, f"wrote {' and '.join(files)}{lacks}"


def _import(args: argparse.Namespace) -> _Result:
    conversion = Conversion(args.path)
    tag = args.tag or conversion.tag
    conversion.write(args.output, tag, _progress("importing"))
    lines = [f"left out, since it cannot be read without code: {n}" for n in conversion.left_out]
    facts = {"path": str(args.output / tag), "left_out": conversion.left_out}
    return facts, "\n".join([*lines, f"wrote {facts['path']}"])
