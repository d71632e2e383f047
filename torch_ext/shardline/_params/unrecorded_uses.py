"""Tells the engine of the uses of a parameter that torch keeps no record of.

A write through `.data` or NumPy changes no version counter, and the next update overwrites the
evidence with the other ranks' shards. Comparing all weights in each step would cost a pass over
them. So the ways to such a write are wrapped, and only weights that took one are compared. The
wrappers are on torch's own classes, since torch treats a subclass differently in many places.
"""

import functools
from typing import Any

import torch
from torch import nn

from shardline._params.handle import ParamHandle, find_handle, note_assigned_gradient
from shardline._params.memoryless import MemorylessTensor
from shardline._params.reads import Origin
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import DATA
from shardline._params.weight_homes import find_resident
from shardline._util.dynamo import hide_from_dynamo


class _Exposing:
    """Takes the place of an attribute of tensors that gives their memory away."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __get__(self, tensor: torch.Tensor | None, kind: type | None = None) -> Any:
        if tensor is None:  # Tensor subclasses know torch's own descriptor by its identity.
            return self._original
        if torch.compiler.is_dynamo_compiling():
            return self._original.__get__(tensor)
        if handle := find_resident(tensor):
            handle.pending.exposed.add(handle.index)
        found = self._original.__get__(tensor)
        if isinstance(found, ShardedTensor) and found._origin:  # Only `data` gives a tensor.
            found._origin = Origin.DATA
        return found


class _Data(_Exposing):
    """Takes the place of `torch.Tensor.data`."""

    def __set__(self, tensor: torch.Tensor, value: Any) -> None:
        """A parameter of no engine that is given a sharded weight becomes a view of that."""
        if isinstance(tensor, nn.Parameter):
            if isinstance(value, ShardedTensor):
                value = value._resolved()
            elif isinstance(value, MemorylessTensor):  # As in `p.data = p.data - p.grad`.
                value = value.detach().clone()
            if handle := find_handle(id(tensor)):
                handle.pending.suspects.add(handle.index)
            elif isinstance(value, ShardedTensor) and isinstance(value._handle, ParamHandle):
                value._put_in(tensor)
                return
        DATA.__set__(tensor, value)


def _set_attribute(param: nn.Parameter, name: str, value: Any) -> None:
    object.__setattr__(param, name, value)
    if name == "grad":
        note_assigned_gradient(param)


@functools.cache
def watch_parameters() -> None:
    """Lasts for the process. Tensors that belong to no engine behave as before."""
    tensors: Any = torch.Tensor
    params: Any = nn.Parameter
    tensors.data, tensors.numpy = _Data(DATA), _Exposing(tensors.numpy)
    params.detach = _Exposing(params.detach)
    params.__setattr__ = _set_attribute
    for function in (_Exposing.__get__, _Data.__set__, _set_attribute):
        hide_from_dynamo(function)
