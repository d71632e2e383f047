"""What cannot train as a replica under torchft, and what the replicas must have in common."""

import importlib
import os
from types import ModuleType

from torch import nn
from torch.optim import Optimizer

from shardline._checkpoint.source import CheckpointSource
from shardline._job.mesh import Mesh
from shardline._options import Options
from shardline._util.callers import calling_framework

FACTS = (
    "the number of ranks",
    "the number of replicas",
    "the parameters' names, shapes or types",
    "the stage or the shard size",
    "the optimizer",
    "the settings for precision, clipping, accumulation or buckets",
)


def import_torchft(options: Options) -> ModuleType:
    os.environ.setdefault("RUST_LOG", "warn")  # Or it prints several lines in every step.
    try:
        return importlib.import_module("torchft")
    except ImportError as error:
        raise ValueError(
            f"{options.name('torchft')} needs the package torchft, which cannot be imported "
            f"({error}). Install it with `pip install 'shardline[torchft]'`"
        ) from error


def check_parts(options: Options, mesh: Mesh, has_experts: bool) -> None:
    """The ranks of a replica enter a round together, each with the same parameters."""
    if options.torchft is not None and (mesh.parts > 1 or has_experts):
        raise ValueError(
            f"{options.name('torchft')} cannot be combined with a pipeline, tensor ranks or experts"
        )


def check_replica(model: nn.Module, optimizer: Optimizer | None, options: Options) -> None:
    """Raises ValueError if the replicas could not stay the same."""
    if options.torchft is None:
        return
    name = options.name("torchft")
    if framework := calling_framework():
        raise ValueError(
            f"{name} cannot be used with {framework}, whose own count of steps a rejoining replica "
            "could not take from a live one. Write the loop with shard() or initialize()"
        )
    if optimizer is None:
        raise ValueError(f"{name} is for a model that trains, and this one has no optimizer")
    if options.reproducible:
        raise ValueError(
            f"{name} cannot be combined with {options.name('reproducible')}, since a step's "
            "batches depend on which replicas are alive"
        )
    if options.sums_ranks:
        raise ValueError(
            f"{name} averages over the replicas that are alive, and cannot add up their gradients. "
            "Remove config key 'gradient_allreduce_op'"
        )
    if options.snapshot_steps is not None:
        raise ValueError(
            f"{name} cannot be combined with {options.name('snapshot_steps')}: a replica that "
            "restarts takes its state from a live one. Remove one of them"
        )
    optimized = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for key, param in model.named_parameters():
        if param.requires_grad and id(param) not in optimized:
            raise ValueError(
                f"with {name} the replicas average only the optimizer's gradients, but parameter "
                f"{key!r} requires one and is not in the optimizer. Add it there, or freeze it"
            )
    import_torchft(options)


def facts_of(source: CheckpointSource) -> list[object]:
    """A value for each of FACTS."""
    runtime, options = source.runtime, source.runtime.options
    assert options.torchft is not None
    return [
        runtime.mesh.size,
        options.torchft.replicas,
        (runtime.names, [(tuple(h.shape), h.dtype, source.trains(h)) for h in source.handles]),
        (options.stage, runtime.native.shard_lengths()),
        type(source.optimizer).__name__,
        (
            (options.bf16_masters, options.bf16_moments, options.eight_bit_moments),
            (options.loss_scale, options.scales_loss(runtime.on_gpu), options.max_norm),
            (options.passes, options.reduce_bucket_size),
        ),
    ]
