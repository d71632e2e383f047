"""Trains GPT-2 large's shape on two ranks from NVMe, and watches their memory from the start.

docs/performance.md has the method. Plain PyTorch then checks the losses, in 14 GiB.
"""

import json
import sys
import time
from pathlib import Path

import launch
import peers
from measure import kib, memory_mib
from report import LOSS_TOLERANCE

LIMIT_MIB = 4096


def _cached_mib() -> float:
    counts = kib("/proc/meminfo")
    return (counts["Cached"] - counts["Shmem"]) / 1024


def main() -> int:
    parser = peers.make_parser(__doc__, swap=True)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--no-check", action="store_true", help="skip the plain PyTorch run")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    python = peers.prepare(args.environment, args.wheel)

    shared_before = kib("/proc/meminfo")["Shmem"]
    peaks = {"start-up": 0.0, "training": 0.0}
    cached: list[float] = []

    def watch(directory: Path, pids: list[int]) -> None:
        phase = "training" if (directory / "training").exists() else "start-up"
        peaks[phase] = max(peaks[phase], memory_mib(pids, shared_before))
        if (directory / "imported").exists():  # Until then the cache fills with libraries.
            cached.append(_cached_mib())
        time.sleep(0.05)

    ours = launch.run(python, "large_rank.py", ["shardline", args.steps, args.swap], pause=watch)
    result = ours | {"peak_mib": peaks, "page_cache_growth_mib": max(cached) - cached[0]}
    gap = 0.0
    if not args.no_check:
        plain = launch.run(python, "large_rank.py", ["plain", args.steps, args.swap])["losses"]
        gap = max(abs(a / b - 1) for a, b in zip(ours["losses"], plain, strict=True))
        result["relative_loss_difference"] = gap
    print(json.dumps(result, indent=1))
    peers.save_json(args.json, result)
    held = max(peaks.values()) + max(result["page_cache_growth_mib"], 0)
    return 0 if held <= LIMIT_MIB and gap <= LOSS_TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
