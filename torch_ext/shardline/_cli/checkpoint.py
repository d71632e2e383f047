"""`shardline checkpoint export` and `import`."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardline._checkpoint.conversion import Conversion
from shardline._checkpoint.deepspeed_import import DeepSpeedConversion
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
    summary = "convert DeepSpeed's ZeRO checkpoint, or torch's distributed one from FSDP2"
    argument = add("import", _import, summary, "old_run new_run")
    argument("output", type=Path, help="the directory to give to load_checkpoint")
    argument("--tag", help="default: the tag that it has")
    argument("--model-key", metavar="KEY", help="which of several models in torch's checkpoint")
    argument("--optimizer-key", metavar="KEY", help="which of several optimizers, or `none`")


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


def _conversion(args: argparse.Namespace) -> Conversion:
    from shardline._checkpoint import dcp_import  # It loads much of torch.

    if dcp_import.recognises(args.path):
        return dcp_import.DcpConversion(args.path, args.model_key, args.optimizer_key)
    if args.model_key is not None or args.optimizer_key is not None:
        raise ValueError("--model-key and --optimizer-key are for torch's distributed checkpoints")
    return DeepSpeedConversion(args.path)


def _import(args: argparse.Namespace) -> _Result:
    conversion = _conversion(args)
    tag = args.tag or conversion.tag
    if (args.output / tag).resolve() == args.path.resolve():
        raise ValueError(f"the result would go into {str(args.path)!r}; give another output")
    conversion.write(args.output, tag, _progress("importing"))
    lines = [f"left out, since {why}: {name}" for name, why in conversion.left_out.items()]
    if not conversion.has_optimizer:
        lines.append("it has no optimizer state, so load it with load_module_only=True")
    state = ", with the optimizer's state" * conversion.has_optimizer
    facts = {
        "path": str(args.output / tag),
        "left_out": list(conversion.left_out),
        "optimizer": conversion.has_optimizer,
    }
    return facts, "\n".join([*lines, f"wrote {facts['path']}{state}"])
