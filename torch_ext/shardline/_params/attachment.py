"""The memory that a sharded parameter and its views have for a time."""

import weakref
from collections.abc import Callable

import torch

from shardline._params.memoryless import absent_memory

# Gives the first tensor the second's storage, and leaves its shape, offset and version alone.
_set_storage: Callable[[torch.Tensor, torch.Tensor], None] = vars(torch)[
    "_functionalize_unsafe_set"
]
# A long block that takes `.data` again and again must not keep all of those.
_MOST_KEPT = 64


class Attachment:
    """The tensors that stand for one weight.

    While the weight is gathered, its memory is *attached* to the parameter and the views, for
    kernels that take raw pointers. They stay sharded tensors, so every write by an operator is
    still seen.
    """

    def __init__(self) -> None:
        # The flat weight, while it is attached.
        self.memory: torch.Tensor | None = None
        # The same, if operators may read it without asking the handle.
        self.direct: torch.Tensor | None = None
        self._views: list[weakref.ref[torch.Tensor]] = []
        self._next_pruning = _MOST_KEPT
        # `swap_tensors` refuses a tensor with a weak reference. So those that may be or become
        # parameters are kept instead, for as long as they have the memory.
        self._kept: list[torch.Tensor] = []
        self._absent: torch.Tensor | None = None

    def attach(self, memory: torch.Tensor, direct: bool, param: torch.Tensor | None) -> None:
        """`memory` must start where its storage does."""
        self.memory, self.direct = memory, memory if direct else None
        if param is not None and not (self._kept and self._kept[0] is param):
            self._kept.insert(0, param)
        self._set_all(memory)

    def detach(self) -> None:
        if (memory := self.memory) is None:
            return
        self.memory = self.direct = None
        if self._absent is None:
            self._absent = absent_memory(memory.nbytes, memory.device)
        self._set_all(self._absent)
        self._let_go()
        self._kept = []

    def _set_all(self, memory: torch.Tensor) -> None:
        tensors = self._kept
        if self._views:
            live = [view for reference in self._views if (view := reference()) is not None]
            self._views = list(map(weakref.ref, live))
            tensors = tensors + live
        for tensor in tensors:
            # A swap or an assignment may have made it another tensor.
            if (attributes := tensor.__dict__).get("_binding") is self:
                _set_storage(tensor, memory)
                attributes["_memory"] = memory

    def _let_go(self) -> list[torch.Tensor]:
        """Refers only weakly to the kept tensors, but for the parameters, which it returns."""
        params = []
        for tensor in self._kept:
            if "_is_param" in tensor.__dict__:
                params.append(tensor)
            elif tensor.__dict__.get("_binding") is self:
                self._views.append(weakref.ref(tensor))
        return params

    def forget(self, view: torch.Tensor) -> None:
        """For one that is about to be swapped."""
        self._views = [reference for reference in self._views if reference() is not view]

    def add(self, view: torch.Tensor, swappable: bool) -> None:
        """For a new view. `swappable` is one such as `.data`, from which parameters are made."""
        if (memory := self.memory) is not None:
            _set_storage(view, memory)
            view.__dict__["_memory"] = memory
        if not swappable:
            self._views.append(weakref.ref(view))
        elif memory is not None:
            if len(self._kept) >= _MOST_KEPT:
                self._kept = self._let_go()
            self._kept.append(view)
        if len(self._views) >= self._next_pruning:
            self._views = [reference for reference in self._views if reference() is not None]
            self._next_pruning = 2 * len(self._views) + _MOST_KEPT
