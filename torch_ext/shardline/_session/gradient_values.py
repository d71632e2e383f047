"""Where the values behind a parameter's `.grad` rest."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Protocol

import torch

from shardline._params.handle import ParamHandle
from shardline._params.partition import Partition
from shardline._params.partitioned_tensor import PartitionedTensor, own_elements
from shardline._session.assigned_gradients import Given
from shardline._session.gradient_factors import GradientFactors
from shardline._util.bridge import from_capsule, to_capsule


def gradient_name(handle: ParamHandle) -> str:
    return f"the gradient of {handle.label}"


class GradientStore(Protocol):
    pending: GradientFactors

    @property
    def factor(self) -> float:
        """What the engine's gradients are, over the window's average."""

    @property
    def is_settled(self) -> bool:
        """Whether all is reduced."""

    def settled(self) -> contextlib.AbstractContextManager[None]:
        """Collective, unless all is reduced. Inside it the shards hold the whole window."""


class EngineGradient(Partition):
    """The gradient of a parameter that the engine trains, in the engine's shards."""

    def __init__(self, handle: ParamHandle, store: GradientStore, keeps_overflow: bool) -> None:
        super().__init__(handle, gradient_name(handle))
        self._store: Callable[[], GradientStore | None] = weakref.ref(store)
        self._keeps_overflow = keeps_overflow

    def leave(self) -> None:
        """Before the engine's values go. It takes no other rank, which may not have kept one."""
        if (store := self._store()) is not None and store.is_settled:
            self.freeze()
        self._store = lambda: None

    def rejoin(self, store: GradientStore) -> None:
        """Undoes `leave`."""
        self._frozen, self.digest, self._store = None, 0, weakref.ref(store)

    def _alive(self) -> GradientStore:
        if (store := self._store()) is None:
            raise RuntimeError(
                f"{self.name} was dropped before the ranks had averaged it, or with an engine that "
                "had failed. To keep a gradient, `.clone()` it on every rank"
            )
        return store

    def read(self) -> torch.Tensor:
        store = self._alive()
        with store.settled():
            capsule = self.handle.native.read_gradient(self.handle.index, False)
        if capsule is None:
            return self.none().new_zeros(self.count)
        own = from_capsule(capsule, torch.float32)
        divisor = store.factor / store.pending[self.handle.index]
        return own if divisor == 1 else own.div_(divisor)

    def write(self, own: torch.Tensor) -> None:
        store, own = self._alive(), own.float()
        if self._keeps_overflow:  # Or clamping would hide that the loss scale is too large.
            old = self.read()
            own = torch.where(old.isfinite(), own, old)
        with store.settled():
            scaled = own if store.factor == 1 else own * store.factor
            self.handle.native.write_gradient(self.handle.index, to_capsule(scaled))
        store.pending.forget(self.handle.index)

    def _multiply_later(self, factor: float) -> bool:
        store = self._alive()
        return store.is_settled and store.pending.multiply(self.handle.index, factor)

    def own_squares(self, partitions: list[Partition]) -> list[float] | None:
        is_ours = (isinstance(each, EngineGradient) and each._frozen is None for each in partitions)
        if self.handle.runtime.options.reproducible or not all(is_ours):
            return None
        store, indices = self._alive(), [each.handle.index for each in partitions]
        with store.settled():
            sums = self.handle.native.read_squares(indices)
        factors = (store.pending[index] / store.factor for index in indices)
        return [total * factor**2 for total, factor in zip(sums, factors, strict=True)]


class LocalGradient(Partition):
    """A gradient of which each rank has its own. They are averaged when the values are first used.

    It serves parameters outside the optimizer, and tensors that the user assigns to `.grad`.
    """

    def __init__(self, handle: ParamHandle, local: torch.Tensor) -> None:
        super().__init__(handle, gradient_name(handle))
        self._own: torch.Tensor | None = None
        self._local: torch.Tensor | None = local.contiguous()  # This rank's sum since that use.
        self.given = Given(self.name, local)
        if self._local is not local:
            self.given.take()

    def add(self, gradient: torch.Tensor) -> None:
        self._local = gradient.contiguous() if self._local is None else self._local.add_(gradient)

    def unaveraged(self) -> torch.Tensor | None:
        return self._local if self._own is None else None

    def read(self) -> torch.Tensor:
        self.given.take()
        self.given.check()
        if self._local is not None:
            total, self._local = self._local.to(torch.float32, copy=True), None
            self.handle.native.sum_for(self.handle.index, to_capsule(total), self.name)
            mean = self.own_part(total) / self.handle.runtime.mesh.divisor
            self._own = mean if self._own is None else self._own + mean
        assert self._own is not None
        return self._own.clone()

    def write(self, own: torch.Tensor) -> None:
        self._own, self._local = own.float(), None


def averaged_on_use(
    handle: ParamHandle, local: torch.Tensor, plus: torch.Tensor | None = None
) -> torch.Tensor:
    """What stands for the average of all ranks' `local`, with which it shares memory until then."""
    if handle.runtime.ranks == 1:
        return local if plus is None else plus.add_(local)
    values = LocalGradient(handle, local)
    if plus is not None and (found := own_elements(plus, values)):
        values.write(found[0])
        values.add(local)
    elif plus is not None:
        values.add(plus.clone())
    return PartitionedTensor.of(values, local.dtype)


def local_gradient(tensor: torch.Tensor | None, handle: ParamHandle) -> LocalGradient | None:
    """The values behind `tensor`, if that is what `averaged_on_use` has given for the parameter."""
    if not isinstance(tensor, PartitionedTensor) or tensor._is_alias:
        return None
    values = tensor._partition
    return values if isinstance(values, LocalGradient) and values.handle is handle else None
