"""`shard`: checks the inputs on all ranks, then starts a session on the user's own objects."""

from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from shardline._config.announce import announce
from shardline._config.config import ConfigSource
from shardline._job.distributed import init_distributed
from shardline._plain.clipping import share_overflows
from shardline._plain.loop import Loop, find_loop
from shardline._plain.pipeline import watch_schedules
from shardline._plain.settings import DEFAULT_STAGE, read_config, without_effect
from shardline._plain.stage_ties import TieSearch
from shardline._plain.traced_stages import join_copies
from shardline._session.start import starting

_M = TypeVar("_M", bound=nn.Module)
_O = TypeVar("_O", bound=Optimizer | None)


def shard(
    model: _M,
    optimizer: _O,
    stage: int | str = DEFAULT_STAGE,
    mesh: DeviceMesh | None = None,
    config: ConfigSource | None = None,
) -> tuple[_M, _O]:
    """Shards `model` and `optimizer` in place, for an ordinary PyTorch loop, and returns them.

    Every rank of the mesh calls it, and the first one's weights win. The model moves to this rank's
    GPU, if there is one. Gradients are averaged over the ranks, and nothing else is done to them.
    `optimizer` is None for a model that only evaluates. `mesh` is as `fully_shard` takes it, and by
    default all ranks shard. `config` has the keys for offload, precision and the like.

    Bad or differing inputs raise ValueError on every rank, with the model unchanged. A second call
    for the same model frees the earlier optimizer's state.
    """
    init_distributed(verbose=False)
    with starting("shard", model, mesh) as start:
        settings = read_config(config, stage, start.mesh.samples)
        start.timeout_s, start.facts = settings.options.timeout_s, settings.facts()
        module = _module_of(model)
        if optimizer is not None and not hasattr(optimizer, "param_groups"):
            raise ValueError(f"`optimizer` must be a torch optimizer, not {optimizer!r:.60}")
        earlier = find_loop(module)
        if earlier is not None and optimizer is not None and earlier.session.optimizer is optimizer:
            raise ValueError("this model and this optimizer are sharded already")
        if is_stage := start.mesh.stages > 1:
            join_copies(module, optimizer)
        start.take(module, optimizer, settings.options, [earlier.session] if earlier else [])
        search = TieSearch(start.inputs) if is_stage else None
    ties = search.agree(start.rendezvous) if search else []

    if earlier is not None:
        earlier.close()
    del earlier
    runtime = start.create_runtime()
    settings.settle(runtime.options)
    if runtime.mesh.rank == 0:
        specs = start.inputs.param_specs()
        announce(settings, runtime, specs, optimizer, without_effect(settings), batches=False)
    Loop(start.inputs, runtime, ties)
    if optimizer is not None:
        watch_schedules()
    if runtime.mesh.parts > 1:
        share_overflows()
    return model, optimizer


def _module_of(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ValueError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise ValueError(
            f"shard() takes the place of {type(model).__name__}: pass it the bare model"
        )
    # Its names are those of checkpoints, whether or not `torch.compile` has wrapped it.
    return getattr(model, "_orig_mod", model)
