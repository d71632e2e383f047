"""Connects the graph ops to one engine's parameters."""

import functools
import weakref
from collections.abc import Callable

import torch

from shardline import _native
from shardline._compile import graph_ops  # noqa: F401 - a port is of no use without the ops.
from shardline._params.handle import ParamHandle
from shardline._util.bridge import from_capsule

_Handles = list[Callable[[], ParamHandle | None]]


def open_port(native: _native.Engine, handles: list[ParamHandle]) -> _native.GraphPort:
    weak: _Handles = [weakref.ref(handle) for handle in handles]
    port = _native.GraphPort(
        native,
        functools.partial(_deliver, weak),
        functools.partial(_end_pass, weak),
        torch._C._autograd._get_current_graph_task_keep_graph,
    )
    for handle in handles:
        port.register(handle.index, handle.key if handle.sharded else handle.local.data_ptr())
    return port


def _deliver(handles: _Handles, index: int, capsule: object) -> None:
    """Gives a gradient to autograd after all, which runs the parameter's hooks and ours."""
    if (handle := handles[index]()) is None:
        return
    if torch._C._current_graph_task_id() != -1:
        if not _is_wanted(handle):
            return
        if (owner := handle.owner()) is not None:
            owner.end_with_graph()
    torch.autograd.backward(handle.param, from_capsule(capsule, handle.dtype).view(handle.shape))


def _is_wanted(handle: ParamHandle) -> bool:
    """A compiled graph computes all gradients, whichever the caller has asked for."""
    node = torch.autograd.graph.get_gradient_edge(handle.param).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        disabled = handle.runtime.options.name("disabled_passes")
        raise RuntimeError(
            f"torch.autograd.grad cannot return the gradient of {handle.name!r}, which the "
            f'compiled graph reduces. Add "reduce" to {disabled}'
        ) from None


def _end_pass(handles: _Handles) -> None:
    if (handle := handles[0]()) is not None and (owner := handle.owner()) is not None:
        owner.end_pass()
