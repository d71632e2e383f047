"""Keeps torch from following the null pointer of a tensor whose values lie elsewhere.

Operators reach such a tensor through its `__torch_dispatch__`. Everything here closes a way around
the dispatcher, with an error in the place of a crash.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch

_COPY_FIRST = "Take a copy with `.detach().clone()` on every rank"


class MemorylessTensor(torch.Tensor):
    """The base of tensor subclasses that have a shape and no memory."""

    @classmethod
    def _allocate(
        cls, geometry: tuple[Sequence[int], Sequence[int], Any, torch.dtype], device: torch.device
    ) -> Self:
        """For `__new__`. The geometry is the sizes, the strides, the offset and the dtype."""
        size, stride, offset, dtype = geometry
        self = torch.Tensor._make_wrapper_subclass(
            cls, size, strides=stride, storage_offset=offset, dtype=dtype, device=device
        )
        torch._C._set_throw_on_mutable_data_ptr(self)  # For `to_dlpack`, and for extensions.
        return self

    @property
    def _label(self) -> str:
        """What errors call it."""
        raise NotImplementedError

    def _refuse(self, problem: str, remedy: str = _COPY_FIRST) -> NoReturn:
        _refuse(self._label, problem, remedy)

    def _resolved(self) -> torch.Tensor:
        """A plain tensor over its memory if it has come to have some, and else itself."""
        return self

    def untyped_storage(self) -> torch.UntypedStorage:
        """The compiler asks for its size and identity."""
        if (storage := vars(self).get("_absent_storage")) is None:
            size = super().untyped_storage().nbytes()
            storage = _AbsentStorage(size, device="meta")  # type: ignore[no-untyped-call]
            storage.label = self._label
            vars(self)["_absent_storage"] = storage
        return storage

    def const_data_ptr(self) -> Any:
        """Later releases of torch have it, and would return the null pointer."""
        return self.data_ptr()

    def storage(self) -> Any:
        self._refuse("its storage needs it whole in memory")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("DLPack cannot share it", "Export `.detach().clone()` instead")

    @property
    def __cuda_array_interface__(self) -> NoReturn:
        raise AttributeError(f"{self._label} is sharded, and has no address. {_COPY_FIRST}")

    def share_memory_(self) -> NoReturn:
        self._refuse("cannot move to torch's shared memory", "Share `.detach().clone()` instead")

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __format__(self, format_spec: str) -> str:
        return (
            format(self.item(), format_spec) if self.dim() == 0 else format(repr(self), format_spec)
        )

    def __float__(self) -> float:
        """`torch.tensor([...])` calls it with `__torch_dispatch__` turned off."""
        keys, include = torch.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with include(keys.Python, False), include(keys.PythonTLSSnapshot, False):
            return float(self.item())

    def apply_(self, callable: Callable[..., Any]) -> Any:
        return self.copy_(self.clone().apply_(callable))

    def map_(self, other: torch.Tensor, callable: Callable[..., Any]) -> Any:
        return self.copy_(self.clone().map_(other.clone(), callable))

    def map2_(self, x: torch.Tensor, y: torch.Tensor, callable: Callable[..., Any]) -> Any:
        return self.copy_(self.clone().map2_(x.clone(), y.clone(), callable))


def absent_memory(nbytes: int, device: torch.device) -> torch.Tensor:
    """A tensor with the storage that a MemorylessTensor is made with."""
    return _Absent._allocate(((nbytes,), (1,), 0, torch.uint8), device)


class _Absent(MemorylessTensor):
    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError


def _refuse(label: str, problem: str, remedy: str) -> NoReturn:
    raise RuntimeError(f"{label} is sharded, and {problem}. {remedy}")


class _AbsentStorage(torch.UntypedStorage):
    """It is on the meta device, so that no tensor with memory can be set to it."""

    label: str

    def _use(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse(self.label, "its storage needs it whole in memory", _COPY_FIRST)

    data_ptr = clone = copy_ = fill_ = resize_ = byteswap = tolist = _use
    to = _to = type = cpu = cuda = pin_memory = share_memory_ = _write_file = _use
    __getitem__ = __setitem__ = __iter__ = __reduce__ = __deepcopy__ = _use

    def __repr__(self) -> str:
        return f"<the storage of {self.label}, which is sharded>"
