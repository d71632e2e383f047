"""One rank of one system on a model of many small tensors. Rank 0 leaves its results."""

import argparse
import importlib
import json
import os
import statistics
import time
from pathlib import Path

import systems
import torch
import torch.distributed as dist
from stack import Stack

WARM_UP_STEPS, STEPS, WIDTH = 2, 5, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system")
    parser.add_argument("tensors", type=int)
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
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

    if dist.get_rank() == 0:
        result = {
            "start": times[0] - start,
            "step": statistics.median(times[-i] - times[-i - 1] for i in range(1, STEPS + 1)),
            "total": times[-1] - start,
            "losses": losses,
        }
        (args.directory / "result.json").write_text(json.dumps(result))
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    main()
