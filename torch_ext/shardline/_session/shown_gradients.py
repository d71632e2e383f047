"""Keeps the `.grad` of the trained parameters true, in both directions."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

import torch

from shardline._params.handle import ParamHandle
from shardline._params.partitioned_tensor import PartitionedTensor, own_elements
from shardline._runtime.edits import Edits
from shardline._session.gradient_values import EngineGradient, GradientStore, gradient_name
from shardline._util.checksum import checksum

_DROPPED = 0  # The digest of that edit.


class _Entry:
    """One parameter. Its tensor serves window after window, unless the user keeps it."""

    def __init__(self, handle: ParamHandle) -> None:
        self.handle, self.param = handle, handle.param
        self.tensor: PartitionedTensor | None = None
        self.idle_references = 0
        self.shown = False  # Whether the engine has a gradient, for which `.grad` is the tensor.
        self.common = False  # Whether all ranks know that it has.

    def references(self) -> int:
        """Those of Python and of C++ to the tensor, and those of its views to the values."""
        assert self.tensor is not None
        python = sys.getrefcount(self.tensor) + sys.getrefcount(self.tensor._source)
        return python + int(self.tensor._use_count())  # type: ignore[attr-defined]

    def is_changed(self) -> bool:
        return self.param.grad is not (self.tensor if self.shown else None)


class ShownGradients:
    """Sets `.grad` when the engine has a gradient, and finds what the user has put in its place.

    Nothing tells it of an assignment to `.grad`, so `absorb` must run before the engine's
    gradients are added to or used.
    """

    def __init__(self, edits: Edits, keeps_overflow: bool) -> None:
        self._edits = edits
        self._keeps_overflow = keeps_overflow
        self._entries: dict[int, _Entry] = {}

    def add(self, handle: ParamHandle) -> None:
        self._entries[handle.index] = _Entry(handle)

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    def show(self, indices: Iterable[int], store: GradientStore, common: bool) -> None:
        """The engine has gradients for these. With `common`, all ranks know of all that it has."""
        for index in indices:
            entry = self._entries[index]
            entry.common |= common
            if entry.shown:
                continue
            if entry.tensor is None:
                self._renew(entry, store)
            entry.shown = True
            if entry.param.grad is None:
                entry.param.grad = entry.tensor

    def _renew(self, entry: _Entry, store: GradientStore) -> None:
        handle, keeps = entry.handle, self._keeps_overflow
        with torch.inference_mode(False):
            entry.tensor = PartitionedTensor.of(EngineGradient(handle, store, keeps), handle.dtype)
        entry.idle_references = entry.references()

    def _withdraw(self, entry: _Entry) -> None:
        """Before the engine's gradient goes. A tensor that the user has kept keeps its values."""
        entry.param.grad = None
        if entry.shown and entry.references() > entry.idle_references:
            assert entry.tensor is not None
            entry.tensor._partition.freeze()
            entry.tensor = None
        entry.shown = entry.common = False

    def withdraw_all(self) -> list[int]:
        """Returns those for which the engine has a gradient."""
        shown = [index for index, entry in self._entries.items() if entry.shown]
        for entry in self._entries.values():
            self._withdraw(entry)
        return shown

    def abandon(self) -> None:
        for entry in self._entries.values():
            if not entry.is_changed():
                entry.param.grad = None
        self._entries.clear()

    def forget_edits(self) -> None:
        self._edits.forget(gradient_name(entry.handle) for entry in self._entries.values())

    def is_changed(self, index: int) -> bool:
        """Whether the user has dropped the parameter's `.grad`, or assigned to it."""
        return self._entries[index].is_changed()

    def changed(self) -> list[int]:
        return [index for index, entry in self._entries.items() if entry.is_changed()]

    def absorb(self, indices: list[int], store: GradientStore) -> dict[int, torch.Tensor]:
        """Between passes. Drops the engine's gradients that the user has dropped or replaced.

        Returns the assigned tensors that are yet to be averaged over the ranks.
        """
        assigned = {}
        for index in indices:
            entry = self._entries[index]
            value, was_common = entry.param.grad, entry.common
            self._withdraw(entry)
            entry.handle.native.drop_gradient(index)
            if was_common:
                self._edits.note(gradient_name(entry.handle), _DROPPED)
            if value is None:
                continue
            if isinstance(value, PartitionedTensor) and self._take_shards(entry, value, store):
                continue
            assigned[index] = value.detach().clone().to_dense()
        return assigned

    def _take_shards(self, entry: _Entry, value: PartitionedTensor, store: GradientStore) -> bool:
        """For a tensor that was computed from the gradient, as in `p.grad = p.grad / 2`."""
        values = EngineGradient(entry.handle, store, keeps_overflow=False)
        if (own := own_elements(value, values)) is None:
            return False
        values.store(*own)
        self.show([entry.handle.index], store, common=True)
        return True

    def overwrite(self, index: int, whole: torch.Tensor, store: GradientStore) -> None:
        values = EngineGradient(self._entries[index].handle, store, keeps_overflow=False)
        values.store(values.own_part(whole), checksum(whole))
        self.show([index], store, common=True)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Inside it, `.grad` is None wherever it stands for the engine's gradient."""
        entries = [e for e in self._entries.values() if e.shown and not e.is_changed()]
        for entry in entries:
            entry.param.grad = None
        try:
            yield
        finally:
            for entry in entries:
                entry.param.grad = entry.tensor
