"""One rank of one round of the collectives benchmark. Rank 0 leaves its results in a directory."""

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

from shardline._backend.call import OPS, SCALARS, Kind

SECONDS = 0.5  # For each measurement, roughly.


def median_microseconds(call: Callable[[], object]) -> float:
    def timed(count: int) -> float:
        times = []
        for _ in range(count):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    count = torch.tensor(min(max(int(SECONDS / timed(5)), 10), 20_000))
    dist.broadcast(count, 0)
    return timed(int(count)) * 1e6


def measure(size: int, own: Any) -> dict[str, float]:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole, piece = torch.empty(size // 4), torch.empty(size // 4 // ranks)
    values = (torch.arange(len(whole)) % 1000).float()
    total = values * sum(range(1, ranks + 1))
    gathered = torch.cat([values[: len(piece)] * (peer + 1) for peer in range(ranks)])

    # Each call, the tensor that it writes, and what that must then hold.
    cases: dict[str, tuple[Callable[[], object], torch.Tensor, torch.Tensor]] = {}
    for system, group in (("Shardline", own), ("Gloo", dist.group.WORLD)):
        bind = functools.partial(functools.partial, group=group)
        cases[f"all-reduce/{system}"] = bind(dist.all_reduce, whole), whole, total
        cases[f"all-gather/{system}"] = (
            bind(dist.all_gather_into_tensor, whole, piece),
            whole,
            gathered,
        )
        scatter = bind(dist.reduce_scatter_tensor, piece, whole)
        cases[f"reduce-scatter/{system}"] = scatter, piece, total.chunk(ranks)[rank]

    # Both are the extension's own entry point, with nothing of torch.distributed around it.
    if int(os.environ["LOCAL_SIZE"]) == ranks:  # DeepSpeed's works only within a host.
        ours, theirs = own._host._channel.run, torch.ops.deepspeed.inference_all_reduce_
        kind, scalar, add = Kind.ALL_REDUCE, SCALARS[whole.dtype], OPS["SUM"].code
        cases["direct all-reduce/Shardline"] = (
            lambda: ours(kind, 0, whole.data_ptr(), whole.nbytes, scalar, add, 0, 0.0),
            whole,
            total,
        )
        cases["direct all-reduce/DeepSpeed"] = lambda: theirs(whole), whole, total

    results = {}
    for name, (call, output, expected) in sorted(cases.items()):
        whole.copy_(values * (rank + 1))
        piece.copy_(whole[: len(piece)])
        call()
        if not torch.equal(output, expected):
            raise RuntimeError(f"{name} of {size} bytes is wrong")
        whole.zero_()  # Or the sums would overflow.
        results[f"{name}/{size}"] = median_microseconds(call)
    return results


def main() -> None:
    *sizes, directory = sys.argv[1:]
    torch.set_num_threads(1)
    deepspeed.init_distributed("gloo")
    own = dist.new_group(backend="shardline")
    results: dict[str, float] = {}
    for size in sizes:
        results |= measure(int(size), own)
    if dist.get_rank() == 0:
        Path(directory, "result.json").write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main()
