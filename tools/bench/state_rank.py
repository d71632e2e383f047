"""One rank that measures its bytes for each parameter, at each stage. Rank 0 leaves the results."""

import ctypes
import gc

import each_rank
import measure
import systems
import torch
import torch.distributed as dist
from stack import Stack

import shardline

LAYERS, WIDTH = 48, 1024
_STATE = ("whole weights", "weight shards", "whole gradients", "gradient shards", "optimizer state")


def _resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()  # A shared page counts for less once the others have mapped it.
    usage = measure.kib("/proc/self/smaps_rollup")
    dist.barrier()
    return 1024 * (usage["Pss_Anon"] + usage["Pss_Shmem"])


def _bytes_a_parameter(stage: int, layers: int) -> dict[str, float]:
    """Within an accumulation window, where all gradients are held. The largest rank's."""
    idle = _resident_bytes()
    model = Stack(layers, WIDTH)
    parameters = sum(param.numel() for param in model.parameters())
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 2,
        "zero_optimization": {"stage": stage},
    }
    engine = shardline.initialize(model=model, optimizer=systems.adamw(model), config=config)[0]
    for _ in range(3):
        inputs = torch.randn(1, WIDTH)
        engine.backward(engine(inputs, inputs).loss)
        engine.step()
    tiers = engine.memory_report()["memory"].values()
    held = sum(tier.get(kind, 0) for tier in tiers for kind in _STATE)
    sizes = torch.tensor([held, _resident_bytes() - idle])
    dist.all_reduce(sizes, dist.ReduceOp.MAX)
    return dict(zip(("held", "resident"), (sizes / parameters).tolist(), strict=True))


def main() -> None:
    args = each_rank.start()
    _bytes_a_parameter(3, layers=1)  # Imports what the others need.
    result = [_bytes_a_parameter(stage, LAYERS) for stage in range(4)]
    each_rank.finish(args.directory, result)


if __name__ == "__main__":
    main()
