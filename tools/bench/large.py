"""Trains a model that is larger than memory from NVMe, and watches its memory from the start.

It has GPT-2 large's shape on two ranks, and plain PyTorch then checks the losses, in 14 GiB. With
--llama it has Llama 2 7B's shape on one rank. docs/performance.md has the methods.
"""

import itertools
import json
import shutil
import sys
import time
from pathlib import Path
from typing import Any

import launch
import peers
from measure import kib, memory_mib
from report import LOSS_TOLERANCE

LIMIT_MIB = 4096
LLAMA_LAYERS, _IN_A_LAYER, _OUTSIDE_THE_LAYERS = 32, 202_383_360, 262_148_096
# The weight, its gradient and two coded moments, and the copy that zero.Init holds at the start.
_DISK_BYTES_A_PARAMETER = 2 + 2 + 2.125 + 2
_DISK_TO_LEAVE = 2**31


def _cached_mib() -> float:
    counts = kib("/proc/meminfo")
    return (counts["Cached"] - counts["Shmem"]) / 1024


def _watched(python: Path, arguments: list[object], ranks: int) -> dict[str, Any]:
    shared_before = kib("/proc/meminfo")["Shmem"]
    peaks = {"start-up": 0.0, "training": 0.0}
    cached: list[float] = []

    def watch(directory: Path, pids: list[int]) -> None:
        phase = "training" if (directory / "training").exists() else "start-up"
        peaks[phase] = max(peaks[phase], memory_mib(pids, shared_before))
        if (directory / "imported").exists():  # Until then the cache fills with libraries.
            cached.append(_cached_mib())
        time.sleep(0.05)

    result: dict[str, Any] = launch.run(python, "large_rank.py", arguments, None, watch, ranks)
    return result | {"peak_mib": peaks, "page_cache_growth_mib": max(cached) - cached[0]}


def _layers_that_fit(swap: Path) -> int:
    swap.mkdir(parents=True, exist_ok=True)
    free = shutil.disk_usage(swap).free
    parameters = (free - _DISK_TO_LEAVE) / _DISK_BYTES_A_PARAMETER
    layers = min(int((parameters - _OUTSIDE_THE_LAYERS) / _IN_A_LAYER), LLAMA_LAYERS)
    if layers < 1:
        raise SystemExit(f"The {free / 1e9:.1f} GB that are free in {swap} hold no layer.")
    print(f"{free / 1e9:.1f} GB are free in {swap}.", file=sys.stderr)
    return layers


def main() -> int:
    parser = peers.make_parser(__doc__, swap=True)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--no-check", action="store_true", help="skip the plain PyTorch run")
    parser.add_argument("--llama", action="store_true", help="with 8-bit state and no masters")
    parser.add_argument("--layers", type=peers.positive, help="by default, as many as fit the disk")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    if args.layers and not args.llama:
        parser.error("--layers needs --llama")
    python = peers.prepare(args.environment, args.wheel)

    result: dict[str, Any]
    if args.llama:
        layers = args.layers or _layers_that_fit(args.swap)
        print(f"Training {layers} of the model's {LLAMA_LAYERS} layers.", file=sys.stderr)
        arguments = ["--layers", layers, "llama", args.steps, args.swap]
        result = {"layers": layers} | _watched(python, arguments, ranks=1)
        has_trained = all(b < a for a, b in itertools.pairwise(result["losses"]))
    else:
        result, gap = _watched(python, ["shardline", args.steps, args.swap], ranks=2), 0.0
        if not args.no_check:
            plain = launch.run(python, "large_rank.py", ["plain", args.steps, args.swap])["losses"]
            gap = max(abs(a / b - 1) for a, b in zip(result["losses"], plain, strict=True))
            result["relative_loss_difference"] = gap
        has_trained = gap <= LOSS_TOLERANCE
    print(json.dumps(result, indent=1))
    peers.save_json(args.json, result)
    held = max(result["peak_mib"].values()) + max(result["page_cache_growth_mib"], 0)
    return 0 if held <= LIMIT_MIB and has_trained else 1


if __name__ == "__main__":
    sys.exit(main())
