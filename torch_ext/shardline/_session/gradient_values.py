"""Where the values behind a parameter's `.grad` rest."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from shardline._params.handle import ParamHandle
from shardline._params.partition import Partition
from shardline._params.partitioned_tensor import PartitionedTensor
from shardline._util.bridge import from_capsule, to_capsule


def gradient_name(handle: ParamHandle) -> str:
    return f"the gradient of {handle.label}"


class GradientStore(Protocol):
    @property
    def factor(self) -> float:
        """What the engine's gradients are, over the window's average."""

    def settled(self) -> contextlib.AbstractContextManager[None]:
        """Collective, unless all is reduced. Inside it the shards hold the whole window."""


class EngineGradient(Partition):
    """The gradient of a parameter that the engine trains, in the engine's shards."""

    def __init__(self, handle: ParamHandle, store: GradientStore, keeps_overflow: bool) -> None:
        super().__init__(handle, gradient_name(handle))
        self._store: Callable[[], GradientStore | None] = weakref.ref(store)
        self._keeps_overflow = keeps_overflow

    def _alive(self) -> GradientStore:
        if (store := self._store()) is None:
            raise RuntimeError(f"{self.name} is gone with its engine")
        return store

    def read(self) -> torch.Tensor:
        store = self._alive()
        with store.settled():
            capsule = self.handle.native.read_gradient(self.handle.index, False)
        if capsule is None:
            return self.none().new_zeros(self.count)
        own = from_capsule(capsule, torch.float32)
        return own if store.factor == 1 else own.div_(store.factor)

    def write(self, own: torch.Tensor) -> None:
        store, own = self._alive(), own.float()
        if self._keeps_overflow:  # Or clamping would hide that the loss scale is too large.
            old = self.read()
            own = torch.where(old.isfinite(), own, old)
        with store.settled():
            scaled = own if store.factor == 1 else own * store.factor
            self.handle.native.write_gradient(self.handle.index, to_capsule(scaled))


class UntrainedGradient(Partition):
    """The gradient of a parameter outside the optimizer, which is averaged on its first use."""

    def __init__(self, handle: ParamHandle) -> None:
        super().__init__(handle, gradient_name(handle))
        self._own: torch.Tensor | None = None
        self._local: torch.Tensor | None = None  # This rank's sum since then.

    def add(self, gradient: torch.Tensor) -> None:
        self._local = gradient if self._local is None else self._local.add_(gradient)

    def read(self) -> torch.Tensor:
        if self._local is not None:
            total, self._local = self._local.float().contiguous(), None
            self.handle.native.sum(to_capsule(total), self.name)
            mean = self.own_part(total) / self.handle.runtime.ranks
            self._own = mean if self._own is None else self._own + mean
        assert self._own is not None
        return self._own.clone()

    def write(self, own: torch.Tensor) -> None:
        self._own, self._local = own.float(), None


def add_untrained(
    handle: ParamHandle, old: torch.Tensor | None, gradient: torch.Tensor
) -> torch.Tensor:
    """The new `.grad` of a parameter outside the optimizer. It keeps `gradient`."""
    if handle.runtime.ranks == 1:
        return gradient if old is None else old.add_(gradient)
    values = old._partition if isinstance(old, PartitionedTensor) else None
    if old is not None and isinstance(values, UntrainedGradient) and values.handle is handle:
        values.add(gradient)
        return old
    values = UntrainedGradient(handle)
    values.add(gradient if old is None else gradient + old.clone())
    return PartitionedTensor.of(values, gradient.dtype)
