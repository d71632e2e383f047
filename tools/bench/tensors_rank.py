"""One rank of one system on a model of many small tensors. Rank 0 leaves its results."""

import importlib
import statistics
import time

import each_rank
import systems
import torch
import torch.distributed as dist
from stack import Stack

WARM_UP_STEPS, STEPS, WIDTH = 2, 5, 64


def main() -> None:
    args = each_rank.start(system=str, tensors=int)
    for name in ("shardline", "torch._dynamo"):  # A fixed cost would flatter the larger model.
        importlib.import_module(name)
    torch.manual_seed(0)
    model = Stack(args.tensors // 2, WIDTH)
    inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))

    dist.barrier()
    start = time.perf_counter()
    step = systems.build(args.system, model, args.directory)
    dist.barrier()
    times, losses = [time.perf_counter()], []
    for _ in range(WARM_UP_STEPS + STEPS):
        losses.append(step(inputs).item())
        dist.barrier()
        times.append(time.perf_counter())

    result = {
        "start": times[0] - start,
        "step": statistics.median(times[-i] - times[-i - 1] for i in range(1, STEPS + 1)),
        "total": times[-1] - start,
        "losses": losses,
    }
    each_rank.finish(args.directory, result)


if __name__ == "__main__":
    main()
