"""Tells the write guard when a script takes a whole weight's memory out of torch's sight.

A write through `.data` or NumPy changes no version counter, and the next update overwrites the
evidence with the other ranks' shards. Comparing all weights in each step would cost a pass over
them. So the ways to such a write are wrapped, and only weights that took one are compared. The
wrappers are on `nn.Parameter` itself, since torch treats a subclass differently in many places.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardline._params.handle import ParamHandle, find_handle
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import DATA
from shardline._params.weight_memoryless import MemorylessTensor
from shardline._params.weight_view import hide_from_dynamo


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(param: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (handle := find_handle(id(param))):
            handle.pending.exposed.add(handle.index)
        return method(param, *args, **kwargs)

    hide_from_dynamo(wrapper)
    return wrapper


def _set_data(param: nn.Parameter, value: Any) -> None:
    """A parameter of no engine that is given a sharded weight becomes a view of that."""
    handle = find_handle(id(param))
    if isinstance(value, ShardedTensor):
        value = value._resolved()
    elif isinstance(value, MemorylessTensor):  # As in `param.data = param.data - param.grad`.
        value = value.detach().clone()
    if handle is not None:
        handle.pending.suspects.add(handle.index)
    elif isinstance(value, ShardedTensor) and isinstance(value._handle, ParamHandle):
        return value._put_in(param)
    DATA.__set__(param, value)
    return None


@functools.cache
def watch_parameters() -> None:
    """Lasts for the process. Parameters that belong to no engine behave as before."""
    kind: Any = nn.Parameter
    kind.data = property(_noting(DATA.__get__), _set_data)
    kind.detach, kind.numpy = _noting(kind.detach), _noting(kind.numpy)
    hide_from_dynamo(_set_data)
