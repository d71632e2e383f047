"""The systems that train a Llama in bf16 on one rank, and how a run is measured."""

import dataclasses
from collections.abc import Callable
from typing import Any

import child
import torch
from llama import Llama, Shape
from rows import Row
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)

import shardline

BATCH = (2, 1 + (16 if child.REHEARSAL else 2048))
TOKENS = BATCH[0] * (BATCH[1] - 1)
CLIP = 1.0
# A rehearsal has only two steps in which to move its weights in bf16.
RATE = 1e-3 if child.REHEARSAL else 1e-5
LOSS_TOLERANCE = 0.01

Step = Callable[[torch.Tensor], torch.Tensor]
System = Callable[[Llama], Step]
TINY = Shape(512, 32, 64, 2, 4, 2)


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: float
    losses: list[float]
    gib: float


def _adamw(model: Llama) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0.01, fused=True)


def fsdp2(
    model: Llama, reshard: bool = True, offload: bool = False, sums: torch.dtype = torch.float32
) -> Step:
    """With fp32 masters, as Shardline has."""
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(child.DEVICE.type, (1,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=sums),
        "offload_policy": CPUOffloadPolicy(not child.REHEARSAL) if offload else OffloadPolicy(),
    }
    for block in model.blocks:
        fully_shard(block, reshard_after_forward=reshard, **settings)
    fully_shard(model, **settings)
    optimizer = _adamw(model)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(tokens)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ours(stage: int, model: Llama, forced: bool = False, **zero: Any) -> Step:
    config = {
        "train_micro_batch_size_per_gpu": BATCH[0],
        "gradient_clipping": CLIP,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, **zero},
        "shardline": {"share_memory": False} if forced else {},
    }
    engine = shardline.initialize(model=model, optimizer=_adamw(model), config=config)[0]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def measure(build: System, shape: Shape, warm_up_steps: int, count: int) -> Run:
    """One batch throughout, so that the loss falls and shows any difference in the update."""
    torch.manual_seed(0)
    with child.DEVICE:
        tokens = torch.randint(shape.vocabulary, BATCH)
        model = Llama(shape).bfloat16().float()  # So that all masters start alike.
    step = build(model)
    losses: list[torch.Tensor] = []

    def steps(number: int) -> None:
        losses.extend(step(tokens).detach() for _ in range(number))
        # It waits for an update that is still running on the host.
        shardline.utils.safe_get_full_optimizer_state(model.norm.weight, "step")

    steps(warm_up_steps)
    if not child.REHEARSAL:
        torch.cuda.reset_peak_memory_stats()
    seconds = child.wall_seconds(lambda: steps(count)) / count
    gib = 0 if child.REHEARSAL else torch.cuda.max_memory_allocated() / 2**30
    return Run(seconds, [loss.item() for loss in losses], gib)


def compare_losses(name: str, runs: list[Run]) -> Row:
    """With those of the first run."""
    first = runs[0].losses
    gaps = [abs(a / b - 1) for run in runs for a, b in zip(run.losses, first, strict=True)]
    agree = all(gap <= LOSS_TOLERANCE for gap in gaps)
    falls = all(run.losses[-1] < run.losses[0] for run in runs)
    result = (
        f"from {first[0]:.3f} to {first[-1]:.3f}, "
        f"alike within {max(gaps):.1e}; needs {LOSS_TOLERANCE:g}"
    )
    return Row(name, "pass" if agree and falls else "FAIL", result)
