"""The systems that the training benchmark compares. Each turns a model into a step function."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

Step = Callable[[torch.Tensor], torch.Tensor]
CLIP = 1.0
QUANTIZED = {"zero_quantized_weights": True, "zero_quantized_gradients": True}


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    """torch's fused kernel, which on CPUs is also faster than DeepSpeed's own."""
    return torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)


def floor(model: Any) -> Step:
    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(tokens, labels=tokens).loss
        torch.autograd.backward(loss)
        model.zero_grad()
        return loss

    return step


def _with_optimizer(model: Any, optimizer: torch.optim.Optimizer | None = None) -> Step:
    optimizer, parameters = optimizer or adamw(model), list(model.parameters())

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = model(tokens, labels=tokens).loss
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ddp(model: Any) -> Step:
    return _with_optimizer(DistributedDataParallel(model, gradient_as_bucket_view=True))


def fsdp2(model: Any, stage: int) -> Step:
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for block in list(model.modules()):
        if type(block).__name__ in model._no_split_modules:
            fully_shard(block, mesh=mesh, reshard_after_forward=stage == 3)
    fully_shard(model, mesh=mesh)
    return _with_optimizer(model)


def fsdp2_tuned(model: Any, stage: int, **dtypes: Any) -> Step:
    """For a slow link: it gathers once in a step, and the next block while one computes."""
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    units, policy = [model, *model.transformer.h], MixedPrecisionPolicy(**dtypes)
    for unit in reversed(units):
        fully_shard(unit, mesh=mesh, reshard_after_forward=False, mp_policy=policy)
    model._set_unshard_async_op(True)  # The CPU has no streams, so a gather would block.
    for unit, following in itertools.pairwise(units):
        unit.set_modules_to_forward_prefetch([following])
    return _with_optimizer(model)


def _with_engine(library: Any, model: Any, stage: int, **extra: Any) -> Step:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, **extra.pop("zero", {})},
        **extra,
    }
    return engine_step(library.initialize(model=model, optimizer=adamw(model), config=config)[0])


def engine_step(engine: Any) -> Step:
    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = engine(tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def deepspeed(model: Any, stage: int, **extra: Any) -> Step:
    import deepspeed as library

    return _with_engine(library, model, stage, **extra)


def deepspeed_tuned(model: Any, stage: int, **extra: Any) -> Step:
    """For a slow link: every weight stays whole, so it gathers once in a step."""
    return deepspeed(model, stage, zero={"stage3_param_persistence_threshold": 10**9}, **extra)


def deepspeed_on_disk(model: Any, stage: int, disk: dict[str, str]) -> Step:
    """Pinned memory, overlapped events and pipelining make it no faster here."""
    return deepspeed(
        model,
        stage,
        zero={"offload_optimizer": disk},
        aio={"block_size": 2**20, "queue_depth": 32},
        zero_force_ds_cpu_optimizer=False,
    )


def shardline(model: Any, stage: int, zero: Any = (), **settings: Any) -> Step:
    import shardline as library

    return _with_engine(library, model, stage, zero=dict(zero), shardline=settings)


def shardline_loop(model: Any, stage: int, **settings: Any) -> Step:
    """The loop that DDP and FSDP2 run."""
    import shardline as library

    config = {"shardline": settings}
    return _with_optimizer(*library.shard(model, adamw(model), stage, config=config))


def build(name: str, model: Any, swap: Path) -> Step:
    """`name` is `floor`, `ddp`, or a family and a stage, as in `fsdp2-3`."""
    if name in ("floor", "ddp"):
        return floor(model) if name == "floor" else ddp(model)
    disk = {"device": "nvme", "nvme_path": str(swap)}
    ample = {"host": "8GiB"}  # The planner then keeps the gathered weights for the backward pass.
    families: dict[str, Callable[..., Step]] = {
        "deepspeed": deepspeed,
        "deepspeed-nvme": functools.partial(deepspeed_on_disk, disk=disk),
        "deepspeed-tuned": deepspeed_tuned,
        "deepspeed-tuned-sums16": functools.partial(
            deepspeed_tuned, communication_data_type="bf16"
        ),
        "deepspeed-tuned-bf16": functools.partial(deepspeed_tuned, bf16={"enabled": True}),
        "fsdp2": fsdp2,
        "fsdp2-tuned": fsdp2_tuned,
        "fsdp2-tuned-sums16": functools.partial(fsdp2_tuned, reduce_dtype=torch.bfloat16),
        "fsdp2-tuned-bf16": functools.partial(fsdp2_tuned, param_dtype=torch.bfloat16),
        "shardline": shardline,
        "shardline-copying": functools.partial(shardline, share_memory=False),
        "shardline-gloo": functools.partial(shardline, transport="gloo"),
        "shardline-loop": shardline_loop,
        "shardline-loop-gloo": functools.partial(shardline_loop, transport="gloo"),
        "shardline-sharded": functools.partial(
            shardline, zero={"stage3_param_persistence_threshold": 0}
        ),
        "shardline-tuned": functools.partial(shardline, memory_budget=ample),
        "shardline-quantized": functools.partial(shardline, zero=QUANTIZED),
        "shardline-tuned-quantized": functools.partial(
            shardline, zero=QUANTIZED, memory_budget=ample
        ),
        "shardline-reproducible": functools.partial(shardline, reproducible=True),
        "shardline-nvme": functools.partial(shardline, zero={"offload_optimizer": disk}),
        "shardline-nvme-8bit": functools.partial(
            shardline, zero={"offload_optimizer": disk}, optimizer_state="8bit"
        ),
        "shardline-nvme-weights": functools.partial(
            shardline, zero={"offload_optimizer": disk, "offload_param": disk}
        ),
    }
    family, _, stage = name.rpartition("-")
    return families[family](model, int(stage))
