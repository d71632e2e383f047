"""One rank of `shardline bench train`. It trains in bf16 on a GPU, and in fp32 on the CPU."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardline
from shardline._job.gpu import gpu_by_default

_WARM_UP_STEPS = 2


def _time(what: str, step: Callable[[], None], steps: int) -> float:
    seconds, shown = [], time.monotonic()
    for number in range(_WARM_UP_STEPS + steps):
        dist.barrier()
        start = time.monotonic()
        step()
        if gpu_by_default():
            torch.cuda.synchronize()
        dist.barrier()
        seconds.append((now := time.monotonic()) - start)
        if dist.get_rank() == 0 and now - shown > 3:
            shown = now
            print(f"measuring {what}: {(number + 1) / (_WARM_UP_STEPS + steps):.0%}", flush=True)
    return statistics.median(seconds[_WARM_UP_STEPS:])


def main(directory: str, layers: int, width: int, tokens: int, steps: int, stage: int) -> None:
    shardline.init_distributed(verbose=False)
    on_gpu = gpu_by_default()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    shape = (width, width // 64, 4 * width, 0.0)
    blocks = (nn.TransformerEncoderLayer(*shape, norm_first=True) for _ in range(layers))
    model = nn.Sequential(*blocks).to(device, dtype)
    inputs = torch.randn(tokens, 1, width, device=device, dtype=dtype)

    def alone() -> None:
        model(inputs).float().square().mean().backward()
        model.zero_grad()

    result = {"parameters": sum(param.numel() for param in model.parameters())}
    floor = _time("the floor", alone, steps)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "bf16": {"enabled": on_gpu},
        "zero_optimization": {"stage": stage},
    }
    engine = shardline.initialize(model=model, config=config)[0]

    def train() -> None:
        engine.backward(engine(inputs).float().square().mean())
        engine.step()

    times = {"floor_seconds": floor, "step_seconds": _time("training", train, steps)}
    if dist.get_rank() == 0:
        Path(directory, "result.json").write_text(json.dumps(result | times))
    dist.barrier()


if __name__ == "__main__":
    main(sys.argv[1], **json.loads(sys.argv[2]))
