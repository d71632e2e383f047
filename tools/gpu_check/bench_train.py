"""A bf16 step of a 1B Llama on one rank, at each stage, against FSDP2."""

import dataclasses
import functools
import gc
import statistics
from collections.abc import Callable

import child
import torch
import torch.distributed as dist
from llama import Llama, Shape
from rows import Row, figure
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardline

SHAPE = Shape(512, 32, 64, 2, 4, 2) if child.REHEARSAL else Shape()
BATCH = (2, 1 + (16 if child.REHEARSAL else 2048))
ROUNDS = 1 if child.REHEARSAL else 3
WARM_UP_STEPS, STEPS = 3, 5
CLIP = 1.0
LOSS_TOLERANCE = 0.01

Step = Callable[[torch.Tensor], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Run:
    seconds: float
    losses: list[float]
    gib: float


def _adamw(model: Llama) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.01, fused=True)


def fsdp2(mesh: DeviceMesh, reshard: bool, model: Llama) -> Step:
    """With fp32 masters and fp32 sums, as Shardline has."""
    policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    optimizer = _adamw(model)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(tokens)
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ours(stage: int, forced: bool, model: Llama) -> Step:
    config = {
        "train_micro_batch_size_per_gpu": BATCH[0],
        "gradient_clipping": CLIP,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage},
        "shardline": {"share_memory": False} if forced else {},
    }
    engine = shardline.initialize(model=model, optimizer=_adamw(model), config=config)[0]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def measure(build: Callable[[Llama], Step]) -> Run:
    """One batch throughout, so that the loss falls and shows any difference in the update."""
    torch.manual_seed(0)
    with child.DEVICE:
        tokens = torch.randint(SHAPE.vocabulary, BATCH)
        model = Llama(SHAPE).bfloat16().float()  # So that all masters start alike.
    step = build(model)
    losses: list[torch.Tensor] = []

    def steps(count: int) -> None:
        losses.extend(step(tokens).detach() for _ in range(count))

    steps(WARM_UP_STEPS)
    if not child.REHEARSAL:
        torch.cuda.reset_peak_memory_stats()
    seconds = child.wall_seconds(lambda: steps(STEPS)) / STEPS
    gib = 0 if child.REHEARSAL else torch.cuda.max_memory_allocated() / 2**30
    return Run(seconds, [loss.item() for loss in losses], gib)


def _rows(runs: dict[str, list[Run]]) -> list[Row]:
    seconds = {name: statistics.median(run.seconds for run in all_) for name, all_ in runs.items()}
    rival = min(seconds[name] for name in runs if name.startswith("FSDP2"))
    rows = []
    for name, all_ in runs.items():
        low, high = (1000 * pick(run.seconds for run in all_) for pick in (min, max))
        gib = max(run.gib for run in all_)
        detail = f"{1000 * seconds[name]:.1f} ms, rounds {low:.1f}-{high:.1f}, {gib:.1f} GiB"
        least = None if name.startswith("FSDP2") or "forced" in name else child.target(1.0)
        rows.append(
            figure(
                f"train: speed of {name} over the faster FSDP2's",
                rival / seconds[name],
                least,
                detail,
            )
        )
    curves = [run.losses for all_ in runs.values() for run in all_]
    pairs = [(a, b) for curve in curves for a, b in zip(curve, curves[0], strict=True)]
    agree = all(abs(a / b - 1) <= LOSS_TOLERANCE for a, b in pairs)
    falls = all(curve[-1] < curve[0] for curve in curves)
    result = (
        f"from {curves[0][0]:.3f} to {curves[0][-1]:.3f}, "
        f"within {max(abs(a / b - 1) for a, b in pairs):.1e} of FSDP2's; needs {LOSS_TOLERANCE:g}"
    )
    return [*rows, Row("train: losses", "pass" if agree and falls else "FAIL", result)]


def main() -> None:
    shardline.init_distributed(verbose=False)
    mesh = init_device_mesh(child.DEVICE.type, (1,))
    systems: dict[str, Callable[[Llama], Step]] = {
        "FSDP2": functools.partial(fsdp2, mesh, True),
        "FSDP2 without resharding": functools.partial(fsdp2, mesh, False),
    }
    for forced in (False, True):
        for stage in range(4):
            systems[f"stage {stage}" + " (forced)" * forced] = functools.partial(
                ours, stage, forced
            )
    runs: dict[str, list[Run]] = {name: [] for name in systems}
    for _ in range(ROUNDS):
        for name, build in systems.items():
            runs[name].append(measure(build))
            print(name, runs[name][-1], flush=True)
            gc.collect()
            torch.cuda.empty_cache()
    child.report(_rows(runs))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
