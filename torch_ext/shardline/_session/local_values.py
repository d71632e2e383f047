"""Flat fp32 copies of this rank's elements of a weight, its gradient and its optimizer state.

The ranks' elements, in the order of the ranks, are all of the parameter's, with no padding. At
stage 0 every rank has them all. A getter returns None for a parameter that no engine trains. Every
rank must make the same calls.
"""

from collections.abc import Callable, Iterable

import torch

from shardline._optim.masters import master_capsule
from shardline._params.handle import ParamHandle, find_handle
from shardline._params.partition import Partition
from shardline._params.partitioned_tensor import own_elements
from shardline._session import full_values
from shardline._util.bridge import for_user
from shardline._util.fail_together import fail_together


class _Local(Partition):
    def __init__(self, handle: ParamHandle) -> None:
        super().__init__(handle, f"the local values of {handle.label}")
        self._own = self.none()

    def read(self) -> torch.Tensor:
        return self._own

    def write(self, own: torch.Tensor) -> None:
        self._own = own


def safe_get_local_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """Of the master weight."""
    if (handle := _trained(param)) is None:
        return None
    full_values.require(param)[1].take_in(handle)
    own = master_capsule(handle, whole=False)
    return _Local(handle).none() if own is None else for_user(own, torch.float32)


def safe_get_local_grad(param: torch.Tensor) -> torch.Tensor | None:
    """Of what `safe_get_full_grad` returns."""
    if (handle := _trained(param)) is None:
        return None
    with full_values.require(param)[1].passes.settled():
        return None if param.grad is None else _own_part(handle, param.grad)


def safe_get_local_optimizer_state(
    param: torch.Tensor, optim_state_key: str
) -> torch.Tensor | None:
    """Of what `safe_get_full_optimizer_state` returns. State of another shape comes whole."""
    if (handle := _trained(param)) is None:
        return None
    value = full_values.optimizer_state(handle, optim_state_key)
    return _own_part(handle, value) if value.shape == param.shape else value.float().clone()


def safe_set_local_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets the master weight, and the parameter to its rounded value."""
    full_values.safe_set_full_fp32_param(param, _joined(param, value))


def safe_set_local_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Call it between `backward` and `step`."""
    full_values.safe_set_full_grad(param, _joined(param, value))


def safe_set_local_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Sets what `safe_get_local_optimizer_state` returns."""
    handle, _ = full_values.require(param, trained=True)
    is_cut = full_values.optimizer_state(handle, optim_state_key).shape == param.shape
    whole = _joined(param, value) if is_cut else value
    full_values.safe_set_full_optimizer_state(param, whole, optim_state_key)


def safe_update_full_grad_vectorized(
    param_list: Iterable[torch.Tensor],
    update_func: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """Replaces each gradient that exists by `update_func(whole_gradient, param)`, one at a time."""
    for param in param_list:
        if (gradient := full_values.safe_get_full_grad(param)) is not None:
            full_values.safe_set_full_grad(param, update_func(gradient, param))


def _trained(param: torch.Tensor) -> ParamHandle | None:
    handle = find_handle(id(param))
    owner = handle and handle.owner()
    return handle if handle and owner and owner.trains(handle) else None


def _own_part(handle: ParamHandle, value: torch.Tensor) -> torch.Tensor:
    local, value = _Local(handle), handle.to_local(value)
    found = own_elements(value, local)
    own = found[0] if found else local.own_part(value.detach().clone())
    return own.to(torch.float32, copy=True)


def _joined(param: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
    """Collective. All ranks' elements, so that the usual checks of a write apply."""
    handle, _ = full_values.require(param, trained=True)
    local = _Local(handle)
    with fail_together(handle.native, local.name):
        if own.numel() != local.count:
            raise ValueError(
                f"this rank has {local.count} elements of {handle.label}, not {own.numel()}"
            )
    local.write(own.detach().to(handle.device, torch.float32).reshape(-1))
    return handle.from_local(local.gather().view(handle.shape))
