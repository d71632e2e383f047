"""Shows an optimizer's code the fp32 master weights, where it asks for the model's parameters."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardline._native import State
from shardline._params.handle import ParamHandle
from shardline._params.memoryless import MemorylessTensor
from shardline._params.operators import call_mapped
from shardline._params.sharded_tensor import ShardedTensor, assign_data
from shardline._params.tensors import data_of
from shardline._util.bridge import for_user, to_capsule
from shardline._util.checksum import checksum

# A tensor's properties and methods that give its values and take no part in autograd.
_DETACHED = frozenset({"data", "detach", "tolist", "item", "assign_data"})
_VALUE_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real"})
# Methods that are about the parameter and not about its values.
_OF_THE_PARAMETER = frozenset(
    {"size", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous"}
    | {"is_floating_point", "is_complex", "__len__", "__hash__", "__repr__", "__format__"}
    | {"requires_grad_", "register_hook", "register_post_accumulate_grad_hook"}
)


def has_master(handle: ParamHandle) -> bool:
    owner = handle.owner()
    return handle.dtype != torch.float32 and owner is not None and owner.trains(handle)


def read_master(handle: ParamHandle) -> torch.Tensor:
    """Collective. A whole fp32 copy."""
    if owner := handle.owner():
        owner.take_in(handle)
    if not has_master(handle):
        return handle.local.detach().to(torch.float32, copy=True)
    return for_user(master_capsule(handle, whole=True), torch.float32).view(handle.shape)


def master_capsule(handle: ParamHandle, whole: bool) -> Any:
    """All of a trained parameter's master, which is collective, or this rank's elements."""
    owner = handle.owner()
    assert owner is not None
    with owner.lent(handle):
        return handle.native.read_master(handle.index, whole)


def write_master(handle: ParamHandle, value: torch.Tensor) -> None:
    """Collective. Also sets the parameter to the rounded value."""
    value = value.detach().to(handle.device, torch.float32)
    handle.local.detach().copy_(value)
    if has_master(handle):
        handle.native.write_state(handle.index, State.MASTER, to_capsule(value), True)
    handle.native.commit_writes()


class Loan:
    """Puts a plain tensor inside a parameter until `end`, in place of the engine's.

    Optimizers know parameters by their identity: as keys, by `id`, and through the model. So the
    object has to stay. `torch.utils.swap_tensors` would refuse one that a graph still refers to,
    which does no harm here, because the graph's tensor comes back before autograd runs again.
    """

    def __init__(self, handle: ParamHandle, values: torch.Tensor, gradient: torch.Tensor) -> None:
        self._param = param = handle.local
        self._class, self._index = type(param), handle.index
        # What the step does with `.data` says nothing about the engine's weight.
        marks = handle.pending.exposed, handle.pending.suspects
        self._unmarked = [indices for indices in marks if handle.index not in indices]
        self._other: torch.Tensor = nn.Parameter(values, handle.param.requires_grad)
        self._other.grad = gradient
        if handle.param.requires_grad:
            self._other.register_post_accumulate_grad_hook(_refuse_backward)
        torch._C._swap_tensor_impl(param, self._other)
        if isinstance(param, ShardedTensor):
            param.__class__, self._other.__class__ = nn.Parameter, self._class  # type: ignore[assignment]

    def end(self) -> torch.Tensor:
        """Returns the values that the parameter had last."""
        values = data_of(self._param)
        for indices in self._unmarked:
            indices.discard(self._index)
        self._param.grad = None
        torch._C._swap_tensor_impl(self._param, self._other)
        self._param.__class__, self._other.__class__ = self._class, nn.Parameter
        del self._other
        return values


def _refuse_backward(_: torch.Tensor) -> NoReturn:
    raise RuntimeError(
        "the optimizer's step runs a backward pass of its own, whose gradients would not be "
        "averaged over the ranks. That is not supported"
    )


class _Substitution(TorchFunctionMode):
    """Gives torch's functions a parameter's master, which it gathers when it is first used."""

    def __init__(self, handles: Mapping[int, ParamHandle], device: torch.device) -> None:
        super().__init__()
        self._handles, self._device = handles, device
        self._like = torch.empty(0, dtype=torch.float32, device=device)
        self._masters: dict[ParamHandle, tuple[torch.Tensor, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if is_property := name in ("__get__", "__set__", "__delete__"):
            name = getattr(func.__self__, "__name__", "")
        if name in ("dtype", "device", "is_cpu", "is_cuda") and id(args[0]) in self._handles:
            return func(self._like)
        if name in _OF_THE_PARAMETER or (is_property and name not in _VALUE_PROPERTIES):
            return func(*args, **(kwargs or {}))
        detached = name in _DETACHED or name.endswith("_like") or name.startswith("new_")

        def master(value: Any) -> Any:
            handle = self._handles.get(id(value))
            # A penalty that the optimizer computes has to reach the parameter's gradient.
            if handle is None or (torch.is_grad_enabled() and value.requires_grad and not detached):
                return value
            if handle not in self._masters:
                whole = read_master(handle).to(self._device)
                self._masters[handle] = whole, checksum(whole)
            return handle.from_local(self._masters[handle][0])

        if func is assign_data and id(args[0]) in self._handles:
            is_memoryless = isinstance(value := master(args[1]), MemorylessTensor)
            args = args[0], value.detach().clone() if is_memoryless else value
        return call_mapped(func, master, args, kwargs or {})

    def write_back(self) -> None:
        for handle, (whole, before) in self._masters.items():
            if whole.shape != handle.shape:
                raise RuntimeError(f"the optimizer has changed the shape of {handle.label}")
            if checksum(whole) != before:
                write_master(handle, whole)


@contextlib.contextmanager
def masters_shown(handles: Iterable[ParamHandle], device: torch.device) -> Iterator[None]:
    """Inside it, these parameters act as fp32 tensors on `device`.

    It is collective only if the block uses their values.
    """
    unlike = {id(h.param): h for h in handles if h.dtype != torch.float32 or h.device != device}
    if not unlike:
        yield
        return
    mode = _Substitution(unlike, device)
    with mode:
        yield
    mode.write_back()
