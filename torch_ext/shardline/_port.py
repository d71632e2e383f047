"""Connects the graph ops to one engine's parameters."""

import functools
import weakref
from collections.abc import Callable

import torch

from shardline import _graph_ops, _native  # noqa: F401 - a port is of no use without the ops.
from shardline._bridge import from_capsule
from shardline._slot import Slot

_Slots = list[Callable[[], Slot | None]]


def open_port(native: _native.Engine, slots: list[Slot]) -> _native.GraphPort:
    weak: _Slots = [weakref.ref(slot) for slot in slots]
    port = _native.GraphPort(
        native,
        functools.partial(_deliver, weak),
        functools.partial(_end_pass, weak),
        torch._C._autograd._get_current_graph_task_keep_graph,
    )
    for slot in slots:
        port.register(slot.index, slot.key if slot.sharded else slot.param.data_ptr())
    return port


def _deliver(slots: _Slots, index: int, capsule: object) -> None:
    """Gives a gradient to autograd after all, which runs the parameter's hooks and ours."""
    if (slot := slots[index]()) is None:
        return
    if torch._C._current_graph_task_id() != -1:
        if not _is_wanted(slot):
            return
        if (trainer := slot.trainer()) is not None:
            trainer.end_with_graph()
    torch.autograd.backward(slot.param, from_capsule(capsule, slot.dtype).view(slot.shape))


def _is_wanted(slot: Slot) -> bool:
    """A compiled graph computes all gradients, whichever the caller has asked for."""
    node = torch.autograd.graph.get_gradient_edge(slot.param).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:
        raise RuntimeError(
            f"torch.autograd.grad cannot return the gradient of {slot.name!r}, which the compiled "
            "graph reduces. Add \"reduce\" to config key 'shardline.disabled_passes'"
        ) from None


def _end_pass(slots: _Slots) -> None:
    if (slot := slots[0]()) is not None and (trainer := slot.trainer()) is not None:
        trainer.end_pass()
