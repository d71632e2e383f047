"""One rank of one system on Llama 3 8B's structure, so narrow that a step is all overhead."""

import statistics
import time

import each_rank
import systems
import torch
import torch.distributed as dist
from small_llama import llama

WARM_UP_STEPS, STEPS, WIDTH = 4, 20, 64


def main() -> None:
    args = each_rank.start(system=str)
    model = llama(layers=32, width=WIDTH, heads=32, words=256)
    tokens = torch.randint(256, (1, 8), generator=torch.Generator().manual_seed(dist.get_rank()))
    # As in the real model, only the norms are small enough to stay whole.
    zero = {"stage3_param_persistence_threshold": WIDTH}
    if args.system == "shardline-gloo-3":
        step = systems.shardline(model, 3, zero, transport="gloo")
    else:
        step = systems.build(args.system, model, args.directory)

    walls, hosts, losses = [], [], []
    for _ in range(WARM_UP_STEPS + STEPS):
        wall, host = time.perf_counter(), time.thread_time()
        losses.append(step(tokens).item())
        hosts.append(time.thread_time() - host)
        dist.barrier()
        walls.append(time.perf_counter() - wall)
    step_s, host_s = (statistics.median(times[WARM_UP_STEPS:]) for times in (walls, hosts))
    each_rank.finish(args.directory, {"step": step_s, "host": host_s, "losses": losses})


if __name__ == "__main__":
    main()
