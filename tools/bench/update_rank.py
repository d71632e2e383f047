"""Times an engine's whole update and other libraries' AdamW in turns, on one thread."""

import argparse
import functools
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import systems
import torch

import shardline

WARM_UP_STEPS, WIDTH = 2, 4096

Measure = Callable[[], float]  # It makes gradients, and returns the seconds of the update.


def _parameters(elements: int, tensors: int) -> torch.nn.ParameterList:
    rows = elements // tensors // WIDTH
    return torch.nn.ParameterList(torch.randn(rows, WIDTH) / 64 for _ in range(tensors))


def _loss(params: torch.nn.ParameterList) -> torch.Tensor:
    """It has a linear layer's gradient, without a product of 16-bit matrices, which CPUs lack."""
    slopes = torch.randn(len(params), WIDTH, dtype=params[0].dtype)
    return torch.stack([(p * slope).sum() for p, slope in zip(params, slopes, strict=True)]).sum()


def _timed(update: Callable[[], object]) -> float:
    start = time.perf_counter()
    update()
    return time.perf_counter() - start


def _plain(params: torch.nn.ParameterList, optimizer: torch.optim.Optimizer) -> Measure:
    def step() -> float:
        optimizer.zero_grad()
        torch.autograd.backward(_loss(params))
        return _timed(optimizer.step)

    return step


def _bitsandbytes(params: torch.nn.ParameterList) -> Measure:
    import bitsandbytes

    return _plain(params, bitsandbytes.optim.AdamW8bit(params.parameters(), lr=1e-4))


def _torchao(params: torch.nn.ParameterList) -> Measure:
    """Its first step compiles the update."""
    from torchao.optim import AdamW8bit

    return _plain(params, AdamW8bit(params.parameters(), lr=1e-4))


def _ours(params: torch.nn.ParameterList, **extra: Any) -> Measure:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": systems.CLIP,
        "zero_optimization": {"stage": 3},
        **extra,
    }
    engine = shardline.initialize(model=params, optimizer=systems.adamw(params), config=config)[0]

    def step() -> float:
        engine.backward(_loss(params))
        seconds = _timed(engine.step)
        if engine.skipped_steps or (engine.get_global_grad_norm() or 0) <= systems.CLIP:
            raise RuntimeError("the update was skipped, or did not clip")
        return seconds

    return step


_EIGHT_BIT = functools.partial(_ours, shardline={"optimizer_state": "8bit"})
SYSTEMS: dict[str, Callable[[torch.nn.ParameterList], Measure]] = {
    "torch": lambda params: _plain(params, systems.adamw(params)),
    "bitsandbytes": _bitsandbytes,
    "torchao": _torchao,
    "shardline-fp32": _ours,
    "shardline-fp16": functools.partial(_ours, fp16={"enabled": True, "loss_scale": 128}),
    "shardline-8bit": _EIGHT_BIT,
    "shardline-8bit-no-masters": functools.partial(
        _EIGHT_BIT, bf16={"enabled": True, "bf16_master_weights_and_grads": True}
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("elements", type=int)
    parser.add_argument("tensors", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("systems", nargs="+", choices=SYSTEMS)
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Shardline's threads follow it.
    torch.set_num_threads(1)
    steps = {name: SYSTEMS[name](_parameters(args.elements, args.tensors)) for name in args.systems}
    turns = [[step() for step in steps.values()] for _ in range(WARM_UP_STEPS + args.steps)]
    result = dict(zip(steps, zip(*turns[WARM_UP_STEPS:], strict=True), strict=True))
    (args.directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
