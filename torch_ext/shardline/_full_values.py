"""Whole fp32 copies of a parameter's weight, gradient and optimizer state, at any stage.

Every rank must make the same calls. A getter returns None for a tensor that belongs to no engine.
"""

import torch

from shardline._bridge import from_capsule, to_capsule
from shardline._native import State
from shardline._optimizers import state_keys
from shardline._slot import Slot, find_slot
from shardline._trainer import Trainer


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """The master weight."""
    if (slot := find_slot(id(param))) is None:
        return None
    if not _has_master(slot):
        return param.detach().to(torch.float32, copy=True)
    return _whole(slot, slot.native.read_state(slot.index, State.MASTER))


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets the master weight, and the parameter to its rounded value."""
    slot, _ = _require(param)
    value = _checked(slot, value)
    param.detach().copy_(value)
    if _has_master(slot):
        slot.native.write_state(slot.index, State.MASTER, to_capsule(value))
    slot.native.commit_writes()


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """The window's gradient so far: averaged, unscaled and unclipped. None if no rank has one."""
    slot = find_slot(id(param))
    if slot is None or (trainer := slot.trainer()) is None or not trainer.trains(slot):
        return param.grad
    capsule = slot.native.read_gradient(slot.index)
    return None if capsule is None else _whole(slot, capsule).div_(trainer.gradient_scale)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replaces what `safe_get_full_grad` returns. Call it between `backward` and `step`."""
    slot, trainer = _require(param, trained=True)
    slot.native.write_gradient(
        slot.index, to_capsule(_checked(slot, value) * trainer.gradient_scale)
    )


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """`exp_avg`, `exp_avg_sq`, `momentum_buffer` or `step`. Zero before the first update."""
    slot = find_slot(id(param))
    if slot is None or (trainer := slot.trainer()) is None or not trainer.trains(slot):
        return None
    _require_fused(trainer)
    if optim_state_key == "step":
        return torch.tensor(float(slot.native.read_steps(slot.index)), device="cpu")
    return _whole(slot, slot.native.read_state(slot.index, _state(trainer, optim_state_key)))


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Sets what `safe_get_full_optimizer_state` returns."""
    slot, trainer = _require(param, trained=True)
    _require_fused(trainer)
    if optim_state_key == "step":
        slot.native.write_steps(slot.index, int(value))
    else:
        state = _state(trainer, optim_state_key)
        slot.native.write_state(slot.index, state, to_capsule(_checked(slot, value)))


def _has_master(slot: Slot) -> bool:
    if (trainer := slot.trainer()) is None:
        return False
    trainer.watch.check_slot(slot)
    return slot.dtype != torch.float32 and trainer.trains(slot)


def _require(param: torch.Tensor, trained: bool = False) -> tuple[Slot, Trainer]:
    slot = find_slot(id(param))
    if slot is None or (trainer := slot.trainer()) is None:
        raise ValueError(f"the tensor of shape {list(param.shape)} is not a parameter of an engine")
    if trained and not trainer.trains(slot):
        raise ValueError(f"{slot.name!r} is not in the optimizer")
    return slot, trainer


def _require_fused(trainer: Trainer) -> None:
    if trainer.torch_update is not None:
        raise ValueError(
            f"{type(trainer.optimizer).__name__} keeps its own state, in parts. Only that of Adam, "
            "AdamW and SGD can be read and set whole"
        )


def _checked(slot: Slot, value: torch.Tensor) -> torch.Tensor:
    if value.shape != slot.shape:
        raise ValueError(f"{slot.name!r} has the shape {list(slot.shape)}, not {list(value.shape)}")
    return value.detach().to(slot.device, torch.float32, copy=True)


def _state(trainer: Trainer, key: str) -> State:
    assert trainer.optimizer is not None
    keys = state_keys(trainer.optimizer)
    if key not in keys:
        raise ValueError(f"the optimizer has no state {key!r}, only {', '.join(keys)} and step")
    return keys[key]


def _whole(slot: Slot, capsule: object) -> torch.Tensor:
    return from_capsule(capsule, torch.float32).view(slot.shape)
