"""Whole fp32 copies of a parameter's weight, gradient and optimizer state, at any stage.

Every rank must make the same calls. A getter returns None for a tensor that belongs to no engine.
"""

from typing import Any

import torch

from shardline._native import State
from shardline._optim.optimizers import state_keys
from shardline._params.handle import ParamHandle, find_handle
from shardline._session.session import Session
from shardline._util.bridge import from_capsule, to_capsule


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """The master weight."""
    if (handle := find_handle(id(param))) is None:
        return None
    if not _has_master(handle):
        return param.detach().to(torch.float32, copy=True)
    with _require(param)[1].write_guard.lent(handle):
        return _whole(handle, handle.native.read_state(handle.index, State.MASTER, True))


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets the master weight, and the parameter to its rounded value."""
    handle, _ = _require(param)
    value = _checked(handle, value)
    param.detach().copy_(value)
    if _has_master(handle):
        handle.native.write_state(handle.index, State.MASTER, to_capsule(value), True)
    handle.native.commit_writes()


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """The window's gradient so far: averaged, unscaled and unclipped. None if no rank has one."""
    handle = find_handle(id(param))
    if handle is None or (session := _session_of(handle)) is None:
        return param.grad
    with session.passes.settled():
        return None if param.grad is None else param.grad.float().clone()


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replaces what `safe_get_full_grad` returns. Call it between `backward` and `step`."""
    handle, session = _require(param, trained=True)
    session.passes.overwrite(handle, _checked(handle, value))


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """`exp_avg`, `exp_avg_sq`, `momentum_buffer` or `step`. Zero before the first update."""
    handle = find_handle(id(param))
    if handle is None or (session := _session_of(handle)) is None or not session.trains(handle):
        return None
    _require_fused(session)
    if optim_state_key == "step":
        return torch.tensor(float(handle.native.read_steps(handle.index)), device="cpu")
    return _whole(
        handle, handle.native.read_state(handle.index, _state(session, optim_state_key), True)
    )


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Sets what `safe_get_full_optimizer_state` returns."""
    handle, session = _require(param, trained=True)
    _require_fused(session)
    if optim_state_key == "step":
        handle.native.write_steps(handle.index, int(value))
    else:
        state = _state(session, optim_state_key)
        handle.native.write_state(handle.index, state, to_capsule(_checked(handle, value)), True)


def _session_of(handle: ParamHandle) -> Session[Any] | None:
    owner = handle.owner()
    return owner if isinstance(owner, Session) else None


def _has_master(handle: ParamHandle) -> bool:
    if (session := _session_of(handle)) is None:
        return False
    session.check(handle)
    return handle.dtype != torch.float32 and session.trains(handle)


def _require(param: torch.Tensor, trained: bool = False) -> tuple[ParamHandle, Session[Any]]:
    handle = find_handle(id(param))
    if handle is None or (session := _session_of(handle)) is None:
        raise ValueError(f"the tensor of shape {list(param.shape)} is not a parameter of an engine")
    if trained and not session.trains(handle):
        raise ValueError(f"{handle.name!r} is not in the optimizer")
    return handle, session


def _require_fused(session: Session[Any]) -> None:
    if session.torch_update is not None:
        raise ValueError(
            f"{type(session.optimizer).__name__} keeps its own state, in parts. Only that of Adam, "
            "AdamW and SGD can be read and set whole"
        )


def _checked(handle: ParamHandle, value: torch.Tensor) -> torch.Tensor:
    if value.shape != handle.shape:
        raise ValueError(
            f"{handle.name!r} has the shape {list(handle.shape)}, not {list(value.shape)}"
        )
    return value.detach().to(handle.device, torch.float32, copy=True)


def _state(session: Session[Any], key: str) -> State:
    assert session.optimizer is not None
    keys = state_keys(session.optimizer)
    if key not in keys:
        raise ValueError(f"the optimizer has no state {key!r}, only {', '.join(keys)} and step")
    return keys[key]


def _whole(handle: ParamHandle, capsule: object) -> torch.Tensor:
    return from_capsule(capsule, torch.float32).view(handle.shape)
