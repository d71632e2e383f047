"""The link between one parameter and its place in the C++ engine."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from shardline._bridge import from_capsule
from shardline._runtime import Runtime

if TYPE_CHECKING:
    import numpy

    from shardline._inventory import Entry
    from shardline._trainer import Trainer

# By id(parameter). DeepSpeed's helpers take a bare parameter and compiled graphs a bare integer,
# so there has to be one index for the process. It owns nothing.
_slots: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()


@dataclasses.dataclass
class Binding:
    """What a sharded parameter and its views stand for, until its `.data` is assigned.

    The views then keep the old values, as in plain PyTorch, in a flat snapshot.
    """

    slot: "Slot"
    snapshot: torch.Tensor | None = None


class Slot:
    def __init__(self, runtime: Runtime, index: int, entry: "Entry", sharded: bool) -> None:
        self.runtime = runtime
        self.native = runtime.native
        self.index = index
        self.name = entry.name
        self.param: torch.Tensor = entry.param
        self.shape = entry.param.shape
        self.dtype = entry.dtype
        self.device = runtime.device
        self.tied = entry.tied
        self.sharded = sharded
        self.trainer: Callable[[], Trainer | None] = lambda: None
        # For each GatheredParameters around it, whether that will keep writes made behind
        # torch's back; and the arrays that were handed out there.
        self.contexts: list[bool] = []
        self.arrays: list[numpy.ndarray] = []
        self.binding = Binding(self)
        self._moved = False

    def register(self) -> None:
        if previous := _slots.get(id(self.param)):
            previous._moved = True
        _slots[id(self.param)] = self

    def acquire(self) -> torch.Tensor:
        """The whole weight, flat and for reading only, until `release`."""
        return self._fetch(self.native.acquire)

    def release(self) -> None:
        self.native.release(self.index)

    def pin(self) -> torch.Tensor:
        """The whole weight, flat and writable, until `unpin`."""
        return self._fetch(self.native.pin)

    def unpin(self, written: bool) -> None:
        self.native.unpin(self.index, written)

    def copy(self) -> torch.Tensor:
        """The whole weight, flat and the caller's own."""
        whole = self.acquire()
        try:
            return whole.clone()
        finally:
            self.release()

    def rebind(self) -> None:
        """Leaves all existing views with the present values."""
        self.binding.snapshot = self.copy()
        self.binding = Binding(self)

    def _fetch(self, call: Callable[[int], object]) -> torch.Tensor:
        if self._moved:
            raise RuntimeError(f"this view of {self.name!r} is from before its latest initialize")
        try:
            return from_capsule(call(self.index), self.dtype)
        except RuntimeError as error:
            if not self.runtime.shares_memory and not isinstance(error, torch.OutOfMemoryError):
                error.add_note(
                    f"Every rank takes part in reading {self.name!r}. To read or save on one rank, "
                    "enter zero.GatheredParameters on all ranks first."
                )
            raise


def find_slot(param_id: int) -> Slot | None:
    return _slots.get(param_id)
