"""Times an engine's whole update and torch's fused AdamW in turns, on one thread."""

import argparse
import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import systems
import torch

import shardline

WARM_UP_STEPS = 2


def _model(elements: int) -> torch.nn.Module:
    return torch.nn.Linear(4096, elements // 4096, bias=False)


def _timed(update: Callable[[], object]) -> float:
    start = time.perf_counter()
    update()
    return time.perf_counter() - start


def _plain(elements: int) -> Callable[[], float]:
    model = _model(elements)
    optimizer = systems.adamw(model)

    def step() -> float:
        optimizer.zero_grad()
        model(torch.randn(1, 4096)).sum().backward()
        return _timed(optimizer.step)

    return step


def _ours(elements: int, dtype: torch.dtype) -> Callable[[], float]:
    model = _model(elements)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": systems.CLIP,
        "zero_optimization": {"stage": 3},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 128},
    }
    engine = shardline.initialize(model=model, optimizer=systems.adamw(model), config=config)[0]
    (weight,) = model.parameters()

    def step() -> float:
        # The same gradient as the layer's, without a product of fp16 matrices, which CPUs lack.
        engine.backward((weight * torch.randn(4096, dtype=dtype)).sum())
        seconds = _timed(engine.step)
        if engine.skipped_steps or (engine.get_global_grad_norm() or 0) <= systems.CLIP:
            raise RuntimeError("the update was skipped, or did not clip")
        return seconds

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("elements", type=int)
    parser.add_argument("steps", type=int)
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Shardline's threads follow it.
    torch.set_num_threads(1)
    steps = {
        "torch": _plain(args.elements),
        "shardline-fp32": _ours(args.elements, torch.float32),
        "shardline-fp16": _ours(args.elements, torch.float16),
    }
    turns = [[step() for step in steps.values()] for _ in range(WARM_UP_STEPS + args.steps)]
    result = dict(zip(steps, zip(*turns[WARM_UP_STEPS:], strict=True), strict=True))
    (args.directory / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
