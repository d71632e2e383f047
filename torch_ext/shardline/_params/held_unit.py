"""Gives the weights of one unit their memory, for as long as something holds the unit."""

import weakref
from collections.abc import Callable

import torch

from shardline._params.base_handle import Binding
from shardline._params.casts import CastHandle
from shardline._params.handle import ParamHandle

# A unit passes through a few slots of the engine's memory.
_MOST_PLACES = 4


class HeldUnit:
    """Holds nest. They must be taken and released in a section of `interrupts.atomic`."""

    def __init__(self, handles: list[ParamHandle]) -> None:
        self.handles = handles
        self.holds = 0
        # How many of the holds are for a module's forward pass.
        self.runs = 0
        # Whether autocast was on when a module of the unit was last called.
        self.autocast = False
        # Whether it is the root, between a forward pass and the backward pass.
        self.awaits_loss = False
        # Holds it for the rest of a layer's backward pass. `Scopes` sets it.
        self.on_demand: Callable[[], Callable[[HeldUnit], None] | None] = lambda: None
        # The casts of its weights, which have memory only while a layer needs them.
        self._casts: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._has_casts = False
        self._native = handles[0].native
        self._member = handles[0].index
        # Making a tensor takes longer than a small layer runs, so those for each place are kept.
        self._places: dict[int, list[torch.Tensor]] = {}
        for handle in handles:
            handle.unit = self

    def hold(self) -> None:
        """Collective, unless it is held."""
        if self.holds:
            self.holds += 1
            return
        try:
            place = self._native.hold_unit(self._member)
        except RuntimeError as error:
            self.handles[0].explain(error)
            raise
        self.holds = 1
        try:
            self._attach(place)
        except BaseException:
            self.release()
            raise

    def hold_for_kernel(self) -> None:
        """Collective. Does nothing outside a backward pass."""
        if (
            not self.holds
            and torch._C._current_graph_task_id() != -1
            and (hold := self.on_demand())
        ):
            hold(self)

    def _attach(self, place: int) -> None:
        if not place or self.handles[0].pending.aliases:
            for handle in self.handles:
                handle.attach()
            return
        if (memories := self._places.get(place)) is None:
            if len(self._places) == _MOST_PLACES:
                self._places.clear()
            memories = [h.to_tensor(self._native.borrow(h.index)) for h in self.handles]
            self._places[place] = memories
        for handle, memory in zip(self.handles, memories, strict=True):
            handle.binding.attach(memory, True, handle.local)

    def release(self) -> None:
        self.holds -= 1
        if self.holds:
            return
        self.awaits_loss = False
        self.drop_casts()
        for handle in self.handles:
            if handle.contexts:
                handle.attach()
            else:
                handle.binding.detach()
        self._native.release_unit(self._member)

    def add_cast(self, binding: Binding, values: torch.Tensor) -> None:
        """`values` are flat. They stay while a layer runs, which may give them to a kernel."""
        self._casts.add(binding)
        self._has_casts = True
        if self.runs or torch._C._current_graph_task_id() != -1:
            binding.attach(values, True, None)

    def drop_casts(self) -> None:
        for binding in self._casts if self._has_casts else ():
            if binding.snapshot is None:
                binding.detach()

    def keep_casts_of(self, handle: ParamHandle) -> None:
        """The weight is about to be written, which its casts must not follow."""
        for binding in list(self._casts) if self._has_casts else ():
            if isinstance(cast := binding.handle, CastHandle) and cast.weight is handle:
                cast.keep()

    def restore_casts(self, nodes: range) -> None:
        """For the backward pass of these nodes, whose kernels may read the saved casts."""
        for binding in list(self._casts) if self._has_casts else ():
            if isinstance(cast := binding.handle, CastHandle) and cast.may_serve(nodes):
                cast.attach()
