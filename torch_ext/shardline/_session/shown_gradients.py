"""Keeps the `.grad` of the trained parameters true, in both directions."""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from sys import getrefcount
from typing import Any

import torch

from shardline._params.handle import ParamHandle
from shardline._params.partitioned_tensor import PartitionedTensor, own_elements
from shardline._params.tensors import local_of
from shardline._runtime.edits import Edits
from shardline._session.assigned_gradients import Given, is_empty_buffer
from shardline._session.gradient_values import (
    EngineGradient,
    GradientStore,
    gradient_name,
    local_gradient,
)
from shardline._session.tensor_ranks import DistributedGradients
from shardline._util.checksum import checksum

_DROPPED = 0  # The digest of that edit.

# `param.grad = value`, without the Python call that a sharded parameter adds to any assignment.
set_grad: Callable[[torch.Tensor, torch.Tensor | None], None] = vars(torch._C.TensorBase)[
    "grad"
].__set__


class Entry:
    """One parameter. Its tensor serves window after window, unless the user keeps it."""

    def __init__(self, handle: ParamHandle, keeps_overflow: bool) -> None:
        self.handle, self.param = handle, handle.param
        # What `.grad` is unless the user has changed it: the tensor if the engine has a gradient.
        self.expected: torch.Tensor | None = None
        self._keeps_overflow = keeps_overflow
        self._tensor: Any = None
        self._idle_references = 0
        self._kept: Callable[[], Any] = lambda: None  # The last tensor that the user kept.

    def _references(self) -> int:
        """Those of Python and of C++ to the tensor, and those of its views to the values."""
        tensors = self._tensor, local_of(self._tensor)
        counts = (getrefcount(tensor) + int(tensor._use_count()) for tensor in tensors)
        return sum(counts) + getrefcount(tensors[1]._source)

    def show(self, store: GradientStore) -> None:
        if self._tensor is None:
            values = EngineGradient(self.handle, store, self._keeps_overflow)
            with torch.inference_mode(False):
                self._tensor = self.handle.as_gradient(
                    PartitionedTensor.of(values, self.handle.dtype)
                )
            self._idle_references = self._references()
        self.expected = self._tensor
        if self.param.grad is None:
            set_grad(self.param, self._tensor)

    def withdraw(self) -> bool:
        """Before the engine's gradient goes. Returns whether it has one."""
        set_grad(self.param, None)
        if self.expected is None:
            return False
        self.expected = None
        if self._references() > self._idle_references:  # The user's tensor keeps its values.
            kept, self._tensor = self._tensor, None
            local_of(kept)._partition.leave()
            self._kept = weakref.ref(kept)
        return True

    def reuse_kept(self, store: GradientStore) -> None:
        """A tensor that the user has kept stands for the engine's gradient again."""
        if self._tensor is None and (kept := self._kept()) is not None:
            local_of(kept)._partition.rejoin(store)
            self._tensor = kept

    def has_overflowed(self) -> bool:
        """Collective, unless all is reduced. Whether this rank's elements show that."""
        if not self._keeps_overflow or self.expected is None:
            return False
        return not local_of(self.expected)._partition.read().isfinite().all()


class ShownGradients:
    """Sets `.grad` when the engine has a gradient, and finds what the user has put in its place.

    `absorb` must run before the engine's gradients are added to or used.
    """

    def __init__(
        self, edits: Edits, distributed: DistributedGradients, keeps_overflow: bool
    ) -> None:
        self.distributed = distributed
        self.entries: dict[int, Entry] = {}  # By the parameter's index.
        self._edits = edits
        self._keeps_overflow = keeps_overflow
        self._common: set[int] = set()  # All ranks know that these have a gradient.
        self._given: dict[int, Given] = {}
        self._hidden: list[int] = []

    def add(self, handle: ParamHandle) -> None:
        self.entries[handle.index] = Entry(handle, self._keeps_overflow)

    def show(self, indices: list[int], store: GradientStore, common: bool) -> None:
        """The engine has gradients for these. With `common`, all ranks know of that."""
        if common:
            self._common.update(indices)
        for index in indices:
            if (entry := self.entries[index]).expected is None:
                entry.show(store)

    def present(self) -> list[int]:
        """Those for which the engine has a gradient."""
        return [index for index, entry in self.entries.items() if entry.expected is not None]

    def withdraw_all(self) -> list[int]:
        """Returns those for which the engine has a gradient."""
        shown = [index for index, entry in self.entries.items() if entry.withdraw()]
        self.distributed.withdraw(keep=False)
        self._common.clear()
        self._given.clear()
        return shown

    def hide_all(self) -> list[int]:
        """The same for gradients that the engine will keep. `.grad` is None until `reveal`."""
        self._hidden = self.present()
        self.distributed.withdraw(keep=True)
        for index in self._hidden:
            set_grad(self.entries[index].param, None)
        self._given.clear()
        return self._hidden

    def reveal(self) -> bool:
        """Returns whether there was any to show."""
        self.distributed.reveal()
        hidden, self._hidden = [self.entries[index] for index in self._hidden], []
        for entry in hidden:
            set_grad(entry.param, entry.expected)
        return any(entry.expected is not None for entry in hidden)

    def abandon(self) -> None:
        for entry in self.entries.values():
            with contextlib.suppress(RuntimeError):  # The engine has failed.
                entry.withdraw()
        self.entries.clear()
        self.distributed.remove_hooks()

    def _unchanged(self) -> list[Entry]:
        return [entry for entry in self.entries.values() if entry.param.grad is entry.expected]

    def check_given(self) -> None:
        """Raises if the user has written to a tensor that `absorb` has taken."""
        for given in self._given.values():
            given.check()

    def refuse_buffers(self, indices: list[int]) -> None:
        """Before a backward pass, whose gradients would not appear in the user's buffer."""
        for entry in (self.entries[index] for index in indices):
            values = local_gradient(value := local_of(entry.param.grad), entry.handle)
            if is_empty_buffer(values.unaveraged() if values else value):
                raise RuntimeError(
                    f"{gradient_name(entry.handle)} is a view of a buffer of zeros, but a backward "
                    "pass adds to the engine's shards, and would leave that buffer as it is. Do "
                    "not assign it, and read and write `.grad` itself"
                )

    def forget_edits(self) -> None:
        self._edits.forget(gradient_name(entry.handle) for entry in self.entries.values())

    def changed(self, only: ParamHandle | None) -> list[int]:
        """Those whose `.grad` the user has dropped, or assigned to."""
        entries = self.entries if only is None else {only.index: self.entries[only.index]}
        return [i for i, entry in entries.items() if entry.param.grad is not entry.expected]

    def absorb(self, indices: list[int], store: GradientStore) -> dict[int, torch.Tensor]:
        """Between passes. Drops the engine's gradients that the user has dropped or replaced.

        Returns the assigned tensors that are yet to be averaged over the ranks.
        """
        for entry in (self.entries[index] for index in indices):  # Before anything is dropped.
            if values := local_gradient(local_of(entry.param.grad), entry.handle):
                values.given.check()
        assigned = {}
        for index in indices:
            entry = self.entries[index]
            value = entry.handle.gradient
            values = local_gradient(value, entry.handle)
            if isinstance(value, PartitionedTensor) and values is None:
                with store.settled():  # It may be a view of the gradient that is about to go.
                    pass
            # Or a clamped copy would hide that the loss scale is too large.
            overflowed = value is not None and entry.has_overflowed()
            entry.withdraw()
            entry.handle.native.drop_gradient(index)
            store.pending.forget(index)
            if index in self._common:
                self._common.remove(index)
                self._edits.note(gradient_name(entry.handle), _DROPPED)
            self._given.pop(index, None)
            if value is None:
                continue
            if values and (local := values.unaveraged()) is not None:
                value = local
            given = values.given if values else Given(gradient_name(entry.handle), value)
            self._given[index] = given
            given.take()
            if self._take_shards(entry, value, store, overflowed):
                continue
            assigned[index] = value.detach().clone().to_dense()
            if overflowed:
                assigned[index].fill_(math.inf)
        return assigned

    def _take_shards(
        self, entry: Entry, value: torch.Tensor, store: GradientStore, overflowed: bool
    ) -> bool:
        """For a tensor that is averaged already, as in `p.grad = p.grad / 2`."""
        values = EngineGradient(entry.handle, store, keeps_overflow=False)
        if (found := own_elements(value, values)) is None:
            return False
        own, digest = found
        values.store(own.fill_(math.inf) if overflowed else own, digest)
        self.show([entry.handle.index], store, common=True)
        return True

    def overwrite(self, index: int, whole: torch.Tensor, store: GradientStore) -> None:
        self._given.pop(index, None)
        values = EngineGradient(self.entries[index].handle, store, keeps_overflow=False)
        values.store(values.own_part(whole), checksum(whole))
        self.show([index], store, common=True)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Inside it, `.grad` is None wherever it stands for the engine's gradient."""
        entries = self._unchanged()
        for entry in entries:
            set_grad(entry.param, None)
        try:
            yield
        finally:
            for entry in entries:
                set_grad(entry.param, entry.expected)
