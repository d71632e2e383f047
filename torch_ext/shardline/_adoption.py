"""Moves a model's weights into the engine, keeping each Parameter object."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from shardline._bridge import to_capsule
from shardline._freed_memory import Trimmer, return_freed_memory
from shardline._inventory import Inventory
from shardline._port import open_port
from shardline._runtime import Runtime
from shardline._sharded_tensor import ShardedTensor, nursery_slot, swap_in
from shardline._slot import Slot


def adopt(model: nn.Module, inventory: Inventory, runtime: Runtime) -> list[Slot]:
    """Collective. Rank 0's values win."""
    slots, trimmer = [], Trimmer()
    with without_weak_references(model):
        for index, sharded in enumerate(runtime.native.sharded()):
            entry = inventory.entries[index]
            slot = Slot(runtime, index, entry, sharded)
            first = _copy(entry.param, runtime.device, entry.dtype)
            runtime.native.load(index, to_capsule(first))
            del first
            _replace(slot)
            trimmer.note(entry.param.nbytes)
            slot.register()
            slots.append(slot)
    runtime.native.commit_writes()
    runtime.port = open_port(runtime.native, slots)

    for name, tensor in inventory.others.items():
        if isinstance(tensor, ShardedTensor):  # A buffer that was made from a sharded weight.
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
    return slots


def whole_weight(slot: Slot) -> torch.Tensor:
    """The engine's memory for a parameter that is not sharded. It never moves."""
    try:
        return slot.acquire().view(slot.shape)
    finally:
        slot.release()


def _copy(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Loading overwrites it, and the original may be a mapped file."""
    if isinstance(tensor, ShardedTensor) and (slot := nursery_slot(tensor)):
        return tensor._within(slot.copy()).to(device, dtype, copy=not tensor._is_whole())
    return tensor.detach().to(device, dtype, copy=True)


def _replace(slot: Slot) -> None:
    param = slot.param
    param.grad = None
    if not slot.sharded and not isinstance(param, ShardedTensor):
        param.data = whole_weight(slot)
        return
    data = ShardedTensor.of(slot) if slot.sharded else whole_weight(slot)
    try:
        swap_in(param, data)
    except RuntimeError as error:
        raise RuntimeError(
            f"cannot shard {slot.name!r} while something holds a weak reference to it, as compiled "
            "code does. Call initialize before running torch.compile"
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
