"""Moves a model's weights into the engine, keeping each Parameter object."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from shardline._params.handle import ParamHandle
from shardline._params.inventory import Inventory
from shardline._params.module_dtypes import cast_companions
from shardline._params.module_references import recompute_weights, released_references
from shardline._params.sharded_tensor import ShardedTensor, init_handle
from shardline._params.tensors import DATA, data_of, memory_of, swap_in, users_attributes
from shardline._params.unrecorded_uses import watch_parameters
from shardline._params.weight_view import geometry_of
from shardline._params.weight_writes import PendingWrites
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import to_capsule
from shardline._util.freed_memory import Trimmer, return_freed_memory


def adopt(model: nn.Module, inventory: Inventory, runtime: Runtime) -> list[ParamHandle]:
    """Collective. Rank 0's values win."""
    with released_references(model):
        handles = _adopt(model, inventory, runtime)
    cast_companions(model)
    recompute_weights(model)
    return handles


def _adopt(model: nn.Module, inventory: Inventory, runtime: Runtime) -> list[ParamHandle]:
    handles, trimmer, pending = [], Trimmer(), PendingWrites()
    watch_parameters()
    with without_weak_references(model):
        for index, sharded in enumerate(runtime.native.sharded()):
            entry = inventory.entries[index]
            handle = ParamHandle(runtime, index, entry, sharded, pending)
            first = _copy(entry.param, runtime.device, entry.dtype)
            runtime.native.set_initial_value(index, to_capsule(_padded(first)))
            del first
            aliases = _attributes_over(entry.param) if entry.opaque else []
            _replace(handle)
            vars(entry.param).update({name: data_of(entry.param) for name in aliases})
            trimmer.note(entry.param.nbytes)
            handle.register()
            handles.append(handle)
    runtime.native.commit_writes()

    for name, tensor in inventory.others.items():
        if isinstance(tensor, ShardedTensor):  # It was made from a sharded weight, or was one.
            swap_in(tensor, _copy(tensor, runtime.device, tensor.dtype))
        if tensor.device != runtime.device:
            tensor.data = tensor.data.to(runtime.device)
        if tensor.numel() > 0:
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            raw = copy.view(-1).view(torch.uint8)
            runtime.native.broadcast(to_capsule(raw), 0, f"the first value of {name!r}")
            if not torch.equal(tensor.detach().contiguous().view(-1).view(torch.uint8), raw):
                tensor.data = copy
    return_freed_memory(runtime.device)
    return handles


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
    try:
        yield
    finally:
        # With cuDNN it would move the weights out of the engine, into a buffer of its own.
        for layer in layers:
            enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
            try:
                layer._init_flat_weights()
            finally:
                torch.backends.cudnn.enabled = enabled
