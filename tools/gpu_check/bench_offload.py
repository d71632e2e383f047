"""Offload on one GPU. Its argument names one of the functions in `PARTS`."""

import dataclasses
import functools
import math
import statistics
import sys
from pathlib import Path

import child
import rounds
import torch
import trainers
from llama import Llama, Shape
from rows import Row, figure
from trainers import TINY, Run, System

LARGE = TINY if child.REHEARSAL else Shape(32_000, 4096, 11_008, 32, 32, 32)
SMALL = TINY if child.REHEARSAL else Shape()
STEPS = (1, 1) if child.REHEARSAL else (2, 3)

ON_HOST: System = functools.partial(trainers.ours, 3, offload_optimizer={"device": "cpu"})
DISK = {"device": "nvme", "nvme_path": "swap"}
ON_DISK: System = functools.partial(trainers.ours, 3, offload_optimizer=DISK, offload_param=DISK)


def _fsdp2_host_bytes(shape: Shape) -> int:
    """Weights and gradients are pinned, which torch rounds up to powers of two. Moments are not."""
    with torch.device("meta"):
        sizes = [param.nbytes for param in Llama(shape).parameters()]
    return sum(2 * 2 ** math.ceil(math.log2(size)) + 2 * size for size in sizes)


def _common_shape() -> Shape:
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = 1024 * int(next(line for line in lines if line.startswith("MemAvailable")).split()[1])
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and limit.read_text().strip().isdigit():
        free = min(free, int(limit.read_text()))
    shapes = [dataclasses.replace(LARGE, layers=n) for n in range(LARGE.layers, 0, -1)]
    return next((s for s in shapes if _fsdp2_host_bytes(s) < 0.9 * free), shapes[-1])


def _speed(run: Run) -> str:
    return f"{trainers.TOKENS / run.seconds:,.0f} tokens/s, {run.gib:.1f} GiB on the GPU"


def _falls(name: str, run: Run) -> Row:
    result = f"{_speed(run)}, loss from {run.losses[0]:.3f} to {run.losses[-1]:.3f}"
    return Row(name, "pass" if run.losses[-1] < run.losses[0] else "FAIL", result)


def host() -> None:
    """FSDP2 needs more host memory, so both take as many of the 7B's layers as it fits."""
    shape = _common_shape()
    title = f"offload-host, {shape.layers} layers"
    systems: dict[str, System] = {
        "Shardline": ON_HOST,
        "FSDP2": functools.partial(trainers.fsdp2, offload=True),
    }
    runs = rounds.measure(title, systems, shape, STEPS, pins=True)
    if "Shardline" in runs:
        child.report(_falls(f"{title}: the optimizer on the host", runs["Shardline"][0]))
    if len(runs) == len(systems):
        pairs = list(zip(runs["FSDP2"], runs["Shardline"], strict=False))
        ratios = [theirs.seconds / ours.seconds for theirs, ours in pairs]
        child.report(
            figure(
                f"{title}: speed over FSDP2's CPU offload",
                statistics.median(ratios),
                child.target(2.0),
                f"{min(ratios):.2f}-{max(ratios):.2f} in {len(ratios)} round(s)",
            ),
            trainers.compare_losses(f"{title}: losses", [run for pair in pairs for run in pair]),
        )


def whole() -> None:
    """All of the 7B's layers."""
    systems: dict[str, System] = {"the optimizer on the host": ON_HOST}
    for name, runs in rounds.measure("offload-7b", systems, LARGE, STEPS, True, most=1).items():
        child.report(_falls(f"offload-7b: {name}", runs[0]))


def nvme() -> None:
    name = "weights and optimizer on NVMe"
    systems: dict[str, System] = {"no offload": functools.partial(trainers.ours, 3), name: ON_DISK}
    runs = rounds.measure("offload-nvme", systems, SMALL, STEPS, pins=True, most=1)
    if name in runs:
        child.report(_falls(f"offload-nvme: {name}", runs[name][0]))
    if len(runs) == len(systems):
        child.report(trainers.compare_losses("offload-nvme: losses", [r[0] for r in runs.values()]))


PARTS = {"host": host, "7b": whole, "nvme": nvme}

if __name__ == "__main__":
    PARTS[sys.argv[1]]()
