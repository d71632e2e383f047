"""`shardline bench train`: how close a small transformer comes to its floor on this machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from shardline._cli import native
from shardline._cli.plan import positive
from shardline._job.gpu import gpu_by_default

_TIMEOUT_S = 3600


def add_to(commands: Any) -> None:
    actions = native.add_group(commands, "bench", "measure this machine", "train --ranks 2")
    summary = "train a transformer, and compare a step with its forward and backward passes alone"
    epilog = "example: shardline bench train --ranks 2 --width 1024"
    parser = actions.add_parser("train", help=summary, description=summary, epilog=epilog)
    parser.set_defaults(run=_run)
    for name, default, text in (
        ("ranks", 1, "each takes a GPU if there are any"),
        ("layers", 4, "of the model"),
        ("width", 512, "of the model, a multiple of 64"),
        ("tokens", 256, "of a rank in a step"),
        ("steps", 5, "that are timed"),
    ):
        options = {"type": positive, "default": default, "help": f"{text}; default: {default}"}
        parser.add_argument(f"--{name}", metavar="N", **options)
    add = parser.add_argument
    add("--stage", type=int, choices=range(4), default=3, help="default: 3")
    add("--profile", type=Path, default="shardline-profile.json", help="for `shardline plan`")
    add("--json", action="store_true", help="print the result as JSON")


def _read_profile(path: Path, on_gpu: bool) -> dict[str, Any]:
    """As tools/cli/profile.cc does."""
    try:
        if not os.access(path.absolute().parent, os.W_OK):
            raise ValueError("its directory is missing or cannot be written")
        fields = (
            json.loads(path.read_text()) if path.exists() else {"base": ("cpu", "h100")[on_gpu]}
        )
        if not isinstance(fields, dict) or not fields.keys() & {"base", "on_host"}:
            raise ValueError("it is no JSON object with 'base' or 'on_host'")
        if fields.get("on_host", fields.get("base") == "cpu") == on_gpu:
            raise ValueError("it is another device's. Name another with --profile")
    except ValueError as error:
        raise ValueError(f"cannot use the profile {str(path)!r}: {error}") from None
    return fields


def _measure(args: argparse.Namespace) -> dict[str, Any]:
    sizes = {name: getattr(args, name) for name in ("layers", "width", "tokens", "steps", "stage")}
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={args.ranks}", "--module"]
        command += ["shardline._cli.bench_rank", directory, json.dumps(sizes)]
        # The ranks show their progress on their standard output.
        ranks = subprocess.Popen(command, stdout=2, stderr=subprocess.PIPE, text=True)
        try:
            log = ranks.communicate(timeout=_TIMEOUT_S)[1]
        except BaseException:
            ranks.terminate()  # torchrun then ends its ranks, which it cannot if it is killed.
            raise
        if ranks.returncode != 0:
            causes = [line for line in log.splitlines() if "Error: " in line]
            raise RuntimeError(f"the ranks have failed: {(causes or [log[-300:]])[0]}")
        return sizes | json.loads(Path(directory, "result.json").read_text())  # type: ignore[no-any-return]


def _run(args: argparse.Namespace) -> int:
    if args.width % 64:
        raise ValueError(f"--width must be a multiple of 64, not {args.width}")
    on_gpu = gpu_by_default()
    profile = _read_profile(args.profile, on_gpu)
    facts = {"ranks": args.ranks} | _measure(args)
    step, floor = facts["step_seconds"], facts["floor_seconds"]
    operations = args.tokens * (
        6 * facts["parameters"] + 12 * args.layers * args.width * args.tokens
    )
    written = {"flops" if on_gpu else "fp32_flops": operations / floor}
    partial = args.profile.with_name(f"{args.profile.name}.{os.getpid()}.partial")
    partial.write_text(json.dumps(profile | written, indent=1) + "\n")
    partial.replace(args.profile)
    facts |= {"tokens_per_second": args.ranks * args.tokens / step}
    facts |= {"profile": str(args.profile), "written": written}
    text = (
        f"{facts['parameters']:,} parameters at stage {args.stage} on {args.ranks} rank(s)\n"
        f"step: {step * 1e3:.1f} ms, {facts['tokens_per_second']:,.0f} tokens/s\n"
        f"forward and backward alone: {floor * 1e3:.1f} ms; a step is {step / floor:.2f} of that\n"
        f"\n{args.profile} now has {json.dumps(written)}"
    )
    print(json.dumps(facts, indent=1) if args.json else text)
    return 0
