"""`shardline plan`: will it fit, and how fast?"""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardline._cli import hardware
from shardline._cli.model_build import DTYPES
from shardline._cli.optimizer_state import OPTIMIZERS
from shardline._config.schema import KEYS
from shardline._options import PLANNER_PASSES

_EXAMPLE = """example:
  shardline plan config.json --world-size 64 --sequence-length 4096 --hardware h100
  shardline plan Qwen/Qwen3-8B --world-size 8 --sequence-length 4096 --hardware a100 --lora-rank 16
  shardline plan config.json --world-size 512 --sequence-length 8192 --hardware h100 --mesh auto
  shardline plan config.json --mesh dp_replicate=8,dp_shard=8,tp=8 --sequence-length 8192 \\
    --hardware h100

The exit status is 0 if the model fits, 1 if it does not, and 2 for bad input."""


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 2**24:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**24}")
    return int(text)


def _as_key(path: str) -> Callable[[str], Any]:
    """Takes what that config key takes."""

    def read(text: str) -> Any:
        try:
            return KEYS[path].read(text)
        except ValueError as expected:
            raise argparse.ArgumentTypeError(f"{text!r} is not {expected}") from None

    return read


_bytes = _as_key("shardline.memory_budget.device")


def _names(text: str) -> list[str]:
    """A comma inside braces belongs to a regular expression."""
    if not (names := re.findall(r"(?:\{[^}]*\}|[^,\s])+", text)):
        raise argparse.ArgumentTypeError(f"{text!r} has no name")
    return names


def _passes(text: str) -> list[str]:
    if not set(names := _names(text)) <= set(PLANNER_PASSES):
        raise argparse.ArgumentTypeError(f"{text!r} must be some of {','.join(PLANNER_PASSES)}")
    return names


def add_to(commands: Any) -> None:
    summary = "predict a language model's memory and step time, with no GPU or weights"
    parser = commands.add_parser(
        "plan",
        help=summary,
        description=summary,
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, a config.json, or its directory")
    add("--revision", help="the branch, tag or commit on the hub")
    add("--config", type=Path, metavar="FILE", help="a training config, for the flags not given")
    add("--world-size", type=positive, metavar="N", help="the number of ranks; default: the mesh's")
    add(
        "--mesh",
        metavar="SIZES",
        help="auto recommends one. Or sizes for pp, dp_replicate, dp_shard, ep, cp and tp, as in "
        "dp_shard=8,tp=2; default: all ranks shard",
    )
    add("--shard-size", type=positive, metavar="N", help="the config's shard_size, with no --mesh")
    add("--hpz-partition-size", type=positive, metavar="N", help="zero_hpz_partition_size")
    add("--sequence-length", type=positive, required=True, metavar="N")
    add("--micro-batch-size", type=positive, metavar="N", help="default: 1")
    add("--accumulation-steps", type=positive, metavar="N", help="default: 1")
    add("--global-batch-size", type=positive, metavar="N", help="sets the accumulation steps")
    add("--hardware", required=True, help=f"{', '.join(hardware.PRESETS)}, cpu or a JSON profile")
    add("--dtype", choices=DTYPES, help="default: bf16 on GPUs, and fp32 on the CPU")
    add("--activation-checkpointing", action="store_true", help="recompute each layer")
    add("--lora-rank", type=positive, metavar="N", help="train only LoRA adapters of this rank")
    add(
        "--lora-target-modules",
        type=_names,
        metavar="NAMES",
        help="as in PEFT: names with commas, all-linear or a regular expression; default: PEFT's",
    )
    add("--lora-modules-to-save", type=_names, metavar="NAMES", help="modules that train in full")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, help="default: adamw")
    add(
        "--optimizer-state",
        type=_as_key("shardline.optimizer_state"),
        metavar="BITS",
        help="8bit keeps the moments in 8 bits, which is lossy; default: 32bit",
    )
    for flag, meaning in {
        "--no-master-weights": "bf16_master_weights_and_grads",
        "--quantized-weights": "zero_quantized_weights",
        "--quantized-gradients": "zero_quantized_gradients",
    }.items():
        add(flag, action="store_true", default=None, help=f"{meaning}, which is lossy")
    add("--stage", choices=["auto", "1", "2", "3"], help="only auto, the default, offloads")
    add("--disabled-passes", type=_passes, metavar="NAMES", help="the planner's")
    add("--device-memory", type=_bytes, metavar="SIZE", help="a rank's budget, such as 70GiB")
    add("--host-memory", type=_bytes, metavar="SIZE", help="the same for a GPU's host")
    add("--nvme-path", metavar="DIRECTORY", help="allows offload to disk")
    add("--json", action="store_true", help="print JSON")
    add("--picture", type=Path, metavar="SVG", help="draw memory and the timeline")
    add("--trace", type=Path, metavar="JSON", help="write the timeline for Perfetto")


def run(args: argparse.Namespace) -> int:
    from shardline._cli.plan_run import plan  # It loads much of torch.

    return plan(args)
