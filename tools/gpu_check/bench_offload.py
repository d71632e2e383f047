"""Offload on one GPU: a 7B Llama with the optimizer on the host, and a 1B one on NVMe.

FSDP2's CPU offload needs more host memory, so the two are compared with as many of the 7B's layers
as it fits. Each run has a process of its own, since torch keeps pinned memory.
"""

import dataclasses
import functools
import math
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import child
import torch
import torch.distributed as dist
import trainers
from llama import Llama, Shape
from rows import Row, figure
from trainers import Run, Step

import shardline

TINY = Shape(512, 32, 64, 2, 4, 2)
LARGE = TINY if child.REHEARSAL else Shape(32_000, 4096, 11_008, 32, 32, 32)
SMALL = TINY if child.REHEARSAL else Shape()
ROUNDS = 1 if child.REHEARSAL else 3
WARM_UP_STEPS, STEPS = 2, 3

System = Callable[[Llama], Step]
ON_HOST: System = functools.partial(trainers.ours, 3, offload_optimizer={"device": "cpu"})
DISK = {"device": "nvme", "nvme_path": "swap"}
ON_DISK: System = functools.partial(trainers.ours, 3, offload_optimizer=DISK, offload_param=DISK)


def _measure(system: System, shape: Shape) -> Run:
    shardline.init_distributed(verbose=False)
    run = trainers.measure(system, shape, WARM_UP_STEPS, STEPS)
    dist.destroy_process_group()
    return run


def measure(system: System, shape: Shape) -> Run:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        run = process.submit(_measure, system, shape).result()
    print(system, shape, run, flush=True)
    return run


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


def main() -> None:
    shape = _common_shape()
    peer: System = functools.partial(trainers.fsdp2, offload=True)
    pairs = [(measure(peer, shape), measure(ON_HOST, shape)) for _ in range(ROUNDS)]
    ratios = [theirs.seconds / ours.seconds for theirs, ours in pairs]
    large = pairs[0][1] if shape == LARGE else measure(ON_HOST, LARGE)
    resident, on_disk = measure(functools.partial(trainers.ours, 3), SMALL), measure(ON_DISK, SMALL)
    child.report(
        [
            _falls("offload: the 7B shape with the optimizer on the host", large),
            figure(
                f"offload: speed over FSDP2's CPU offload, {shape.layers} layers",
                statistics.median(ratios),
                child.target(2.0),
                f"rounds {min(ratios):.2f}-{max(ratios):.2f}, {_speed(pairs[0][1])}",
            ),
            trainers.compare_losses("offload: losses on the host", [r for p in pairs for r in p]),
            _falls("offload: weights and optimizer on NVMe", on_disk),
            trainers.compare_losses("offload: losses on NVMe", [resident, on_disk]),
        ]
    )


if __name__ == "__main__":
    main()
