"""Moves a model's weights into the engine, keeping each Parameter object."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from shardline._job.gpu import Gpu
from shardline._job.groups import group_of
from shardline._params.handle import ParamHandle
from shardline._params.inventory import Inventory
from shardline._params.module_dtypes import cast_buffers, cast_companions
from shardline._params.module_references import recompute_weights, released_references
from shardline._params.sharded_tensor import ShardedTensor, init_handle
from shardline._params.tensors import (
    DATA,
    data_of,
    is_distributed,
    local_of,
    memory_of,
    reattach_hooks,
    swap_in,
    users_attributes,
)
from shardline._params.unrecorded_uses import watch_parameters
from shardline._params.weight_view import geometry_of
from shardline._params.weight_writes import PendingWrites
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import to_capsule
from shardline._util.freed_memory import Trimmer, return_freed_memory

# Of the GPU's free memory. The rest is for the engine's buckets and for one weight in transit.
_WEIGHTS_SHARE = 0.75


def adopt(model: nn.Module, inventory: Inventory, runtime: Runtime) -> list[ParamHandle]:
    """Collective. Rank 0's values win."""
    pending = PendingWrites()
    with released_references(model):
        handles = _adopt(model, inventory, runtime, pending)
        if runtime.on_gpu:
            _move_the_rest(model, inventory, runtime.device)
            for handle in handles:
                if handle.distribution:
                    handle.distribution.put_inside(handle.local)
            pending.suspects.clear()  # It has assigned each parameter's `.data` to itself.
    cast_companions(model)
    if dtype := runtime.options.buffer_dtype:
        cast_buffers(model, dtype)
    recompute_weights(model)
    return handles


def _move_the_rest(model: nn.Module, inventory: Inventory, device: torch.device) -> None:
    """Modules move tensors of their own in `_apply`, as metrics do, or note the device in `to`."""
    attributes = [(param, users_attributes(param)) for param in model.parameters()]
    with without_weak_references(model):
        if inventory.devices <= {device}:  # Its own `to` may refuse, as a quantized model's does.
            nn.Module.to(model, device)
        else:
            model.to(device)
    for param, own in attributes:  # It swaps the tensor inside a sharded one, even for the same.
        vars(param).update(own)
        reattach_hooks(param)


@contextlib.contextmanager
def making_room(model: nn.Module, inventory: Inventory, needed: int, gpu: Gpu) -> Iterator[None]:
    """Goes around the start of an engine, which allocates `needed` bytes of weights at once.

    If those do not fit beside the model's, the model's go to the host, from where `adopt` takes
    them one at a time.
    """
    plain = (local_of(entry.param) for entry in inventory.entries if not entry.opaque)
    params = [p for p in plain if p.device == gpu.device and not isinstance(p, ShardedTensor)]
    if not params or needed <= _WEIGHTS_SHARE * gpu.usable_bytes():
        yield
        return

    def move(device: torch.device) -> None:
        with released_references(model):
            for param in params:
                DATA.__set__(param, data_of(param).to(device))

    try:
        move(torch.device("cpu"))
        return_freed_memory(gpu.device)
        yield
    except BaseException:
        with contextlib.suppress(torch.OutOfMemoryError):  # The first error says more.
            move(gpu.device)
        raise


def _adopt(
    model: nn.Module, inventory: Inventory, runtime: Runtime, pending: PendingWrites
) -> list[ParamHandle]:
    handles, trimmer = [], Trimmer()
    watch_parameters()
    with without_weak_references(model):
        for index, sharded in enumerate(runtime.native.sharded()):
            entry = inventory.entries[index]
            handle = ParamHandle(runtime, index, entry, sharded, pending)
            first = _padded(_copy(handle.local, runtime.device, entry.dtype))
            if len(entry.copies) > 1:
                dist.broadcast(first, entry.copies[0], group_of(entry.copies, first.device.type))
            runtime.native.set_initial_value(index, to_capsule(first))
            del first
            aliases = _attributes_over(entry.param) if entry.opaque else []
            _replace(handle)
            vars(entry.param).update({name: data_of(entry.param) for name in aliases})
            trimmer.note(handle.local.nbytes)
            handle.register()
            handles.append(handle)
    runtime.native.commit_writes()

    for name, tensor in inventory.others.items():
        if is_distributed(tensor) and not local_of(tensor).numel():
            _cast_empty(tensor, runtime.options.param_dtype)
        tensor = local_of(tensor)  # noqa: PLW2901
        if isinstance(tensor, ShardedTensor):  # It was made from a sharded weight, or was one.
            swap_in(tensor, _copy(tensor, runtime.device, tensor.dtype))
        if tensor.device != runtime.device:
            tensor.data = tensor.data.to(runtime.device)
        if tensor.numel() > 0 and name not in inventory.unshared:
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            raw = copy.view(-1).view(torch.uint8)
            runtime.native.broadcast(to_capsule(raw), 0, f"the first value of {name!r}")
            if not torch.equal(tensor.detach().contiguous().view(-1).view(torch.uint8), raw):
                tensor.data = copy
    return_freed_memory(runtime.device)
    return handles


def _cast_empty(param: torch.Tensor, dtype: torch.dtype | None) -> None:
    """A DTensor of which this rank has nothing must have the dtype that it has on the others."""
    if dtype and isinstance(param, nn.Parameter) and param.is_floating_point():
        from shardline._params.distribution import Distribution  # A slow import.

        Distribution(param, dtype, None).put_inside(data_of(local_of(param)).to(dtype))


def _copy(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Loading overwrites it, and the original may be a mapped file."""
    if isinstance(tensor, ShardedTensor) and (handle := init_handle(tensor)):
        return tensor._within(handle.copy()).to(device, dtype, copy=not tensor._is_whole())
    return data_of(tensor).to(device, dtype, copy=True)


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes, with one more if they are odd in number."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    return torch.cat([raw, raw.new_zeros(1)]) if len(raw) % 2 else raw


def _attributes_over(param: torch.Tensor) -> list[str]:
    """The attributes that are its data once more, as in bitsandbytes' 8-bit weights."""
    place = memory_of(param), geometry_of(param)
    tensors = (
        (name, value) for name, value in users_attributes(param).items() if torch.is_tensor(value)
    )
    return [name for name, value in tensors if (memory_of(value), geometry_of(value)) == place]


def _replace(handle: ParamHandle) -> None:
    param = handle.param
    param.grad = None
    if handle.distribution:
        data = ShardedTensor.of(handle) if handle.sharded else handle.engine_memory()
        handle.local = nn.Parameter(data, requires_grad=False)
        handle.distribution.put_inside(handle.local)
        return
    if not handle.sharded and not isinstance(param, ShardedTensor):
        DATA.__set__(param, handle.engine_memory())
        return
    data = ShardedTensor.of(handle) if handle.sharded else handle.engine_memory()
    try:
        swap_in(param, data)
    except RuntimeError as error:
        raise RuntimeError(
            f"cannot shard {handle.name!r} while something holds a weak reference to it, as "
            "compiled code does. Call initialize before running torch.compile"
        ) from error


@contextlib.contextmanager
def without_weak_references(model: nn.Module) -> Iterator[None]:
    """Recurrent layers keep weak references to their weights, which swap_tensors refuses."""
    layers = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    for layer in layers:
        layer._flat_weight_refs = []
    with _without_cudnn() if layers else contextlib.nullcontext():
        try:
            yield
        finally:
            for layer in layers:
                layer._init_flat_weights()


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """With it, a recurrent layer moves its weights out of the engine, into a buffer of its own."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
