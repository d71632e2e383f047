"""Whole fp32 copies of a parameter's weight, gradient and optimizer state, at any stage.

For a DTensor they are plain tensors of its whole shape.
Every rank must make the same calls. A getter returns None for a tensor that belongs to no engine.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from shardline._native import State
from shardline._optim.masters import read_master, write_master
from shardline._optim.state_stores import EngineStore
from shardline._params.handle import ParamHandle, find_handle
from shardline._params.parts import whole_of
from shardline._params.tensors import is_distributed, local_of
from shardline._session.session import Session
from shardline._util.bridge import to_capsule


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """The master weight."""
    if (handle := find_handle(id(param))) is None:
        return whole_of(param.detach().float()) if _is_absent(param) else None
    return whole_of(handle.from_local(read_master(handle)))


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets the master weight, and the parameter to its rounded value."""
    if _is_absent(param):
        return
    handle, _ = require(param)
    write_master(handle, _checked(handle, value))


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """The window's gradient so far: averaged, unscaled and unclipped. None if no rank has one."""
    handle = find_handle(id(param))
    if handle is None or (session := _session_of(handle)) is None:
        is_split = param.grad is not None and _is_absent(param)
        return whole_of(param.detach().float()) if is_split else param.grad
    with session.passes.settled():
        return None if param.grad is None else whole_of(param.grad.float().clone())


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replaces what `safe_get_full_grad` returns. Call it between `backward` and `step`."""
    if _is_absent(param):
        return
    handle, session = require(param, trained=True)
    session.passes.overwrite(handle, _checked(handle, value))


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """A copy of `optimizer.state[param][optim_state_key]`.

    Before the first update, the state of Adam, AdamW and SGD is zero.
    """
    handle = find_handle(id(param))
    if _is_absent(param):
        step = optim_state_key == "step"
        return None if step else whole_of(param.detach().float())
    if handle is None or (session := _session_of(handle)) is None or not session.trains(handle):
        return None
    return whole_of(optimizer_state(handle, optim_state_key).detach().float().clone())


def optimizer_state(handle: ParamHandle, key: str) -> torch.Tensor:
    """Of a trained parameter. Sharded values are gathered only when they are read."""
    _, session = require(handle.param)
    with _engine_store(session, handle) as store:
        if store is None:
            return torch.as_tensor(_entry(session, handle, key)[key])
        if key == "step":
            return torch.tensor(float(handle.native.read_steps(handle.index)), device="cpu")
        _state(store, key)
        return handle.from_local(store.tensor(handle, key))


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Sets what `safe_get_full_optimizer_state` returns."""
    if _is_absent(param):
        return
    handle, session = require(param, trained=True)
    with _engine_store(session, handle) as store:
        if store is None:
            entry = _entry(session, handle, optim_state_key)
            if torch.is_tensor(old := entry[optim_state_key]):
                new = torch.as_tensor(value).detach().reshape(old.shape)
                local_of(old).copy_(handle.to_local(new))
            else:
                entry[optim_state_key] = type(old)(value)
            return
        if optim_state_key == "step":
            handle.native.write_steps(handle.index, int(value))
        else:
            state = _state(store, optim_state_key)
            handle.native.write_state(
                handle.index, state, to_capsule(_checked(handle, value)), True
            )
        store.note_assigned(handle)


@contextlib.contextmanager
def _engine_store(session: Session[Any], handle: ParamHandle) -> Iterator[EngineStore | None]:
    """For a fused update. It has taken in the user's changes to the parameter's state."""
    assert session.managed is not None
    view = session.managed.view
    if view is None or not isinstance(view.store, EngineStore):
        yield None
        return
    with view.in_store(handle):
        yield view.store


def _entry(session: Session[Any], handle: ParamHandle, key: str) -> dict[str, Any]:
    assert session.optimizer is not None
    entry: dict[str, Any] = session.optimizer.state.get(handle.param, {})
    if key not in entry:
        others = f"only {', '.join(entry)}" if entry else "nor any other before its first update"
        raise ValueError(f"the optimizer has no state {key!r} for {handle.name!r}, {others}")
    return entry


def _is_absent(param: torch.Tensor) -> bool:
    """Whether it is a DTensor of which only other ranks have elements."""
    return is_distributed(param) and not local_of(param).numel()


def _session_of(handle: ParamHandle) -> Session[Any] | None:
    owner = handle.owner()
    return owner if isinstance(owner, Session) else None


def require(param: torch.Tensor, trained: bool = False) -> tuple[ParamHandle, Session[Any]]:
    handle = find_handle(id(param))
    if handle is None or (session := _session_of(handle)) is None:
        raise ValueError(f"the tensor of shape {list(param.shape)} is not a parameter of an engine")
    if trained and not session.trains(handle):
        raise ValueError(f"{handle.name!r} is not in the optimizer")
    return handle, session


def _checked(handle: ParamHandle, value: torch.Tensor) -> torch.Tensor:
    if value.shape != (shape := handle.param.shape):
        raise ValueError(f"{handle.name!r} has the shape {list(shape)}, not {list(value.shape)}")
    local: torch.Tensor = handle.to_local(value.detach())
    return local.to(handle.device, torch.float32, copy=True, memory_format=torch.contiguous_format)


def _state(store: EngineStore, key: str) -> State:
    if key not in store.keys:
        raise ValueError(
            f"the optimizer has no state {key!r}, only {', '.join(store.keys)} and step"
        )
    return store.keys[key]
