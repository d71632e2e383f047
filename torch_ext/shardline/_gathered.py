"""`zero.GatheredParameters`."""

import contextlib
from collections.abc import Iterable
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from shardline._nursery import NurserySlot
from shardline._sharded_tensor import nursery_slot
from shardline._slot import BaseSlot, Slot, find_slot


class GatheredParameters:
    """Keeps parameters whole inside a `with` block that every rank enters.

    Inside it, any rank may read them on its own. With `modifier_rank`, that rank's values replace
    everyone's at the end. Without it, a write counts if every rank makes it.

    Tensors that belong to no engine and are not from `zero.Init` are left alone. `fwd_module` is
    not needed: any module may read any parameter.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor | None] | None,
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        if params is None or not enabled:
            params = []
        tensors = [params] if isinstance(params, torch.Tensor) else list(params)
        found = dict.fromkeys(slot_of(tensor) for tensor in tensors)
        # In the engine's order, since a set of parameters has another order on each rank.
        self._slots = sorted(filter(None, found), key=lambda slot: (slot.index, slot.label))
        self._one_for_each_link = list({slot.link: slot for slot in self._slots}.values())
        self._modifier_rank = modifier_rank
        self._exits: list[contextlib.ExitStack] = []
        if self._slots and modifier_rank not in (None, *range(dist.get_world_size())):
            raise ValueError(f"modifier_rank is {modifier_rank}, but there is no such rank")

    def __enter__(self) -> None:
        self._commit(NurserySlot)  # So that every rank sees rank 0's values.
        with contextlib.ExitStack() as stack:
            for slot in self._slots:
                slot.pin()
                slot.contexts.append(self._modifier_rank is not None)
                stack.callback(self._leave, slot)
            self._exits.append(stack.pop_all())

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        shares = self._modifier_rank is not None and error is None
        with self._exits.pop():
            for slot in self._slots if shares else ():
                self._share(slot)
        if error is None:
            self._commit(BaseSlot if shares else NurserySlot)

    def _commit(self, kind: type) -> None:
        for slot in self._one_for_each_link:
            if isinstance(slot, kind):
                slot.commit_writes()

    def _share(self, slot: BaseSlot) -> None:
        assert self._modifier_rank is not None
        if isinstance(slot, Slot) and (trainer := slot.trainer()):
            trainer.watch.check_slot(slot)
        whole = slot.pin()
        try:
            slot.broadcast(whole, self._modifier_rank, f"the new value of {slot.label}")
        finally:
            slot.unpin(written=True)

    @staticmethod
    def _leave(slot: BaseSlot) -> None:
        slot.contexts.pop()
        if isinstance(slot, Slot) and (trainer := slot.trainer()):
            trainer.watch.suspect(slot)
        while slot.arrays and not slot.contexts:
            slot.arrays.pop().flags.writeable = False  # It is a snapshot from here on.
        slot.unpin(written=False)


def slot_of(tensor: object) -> BaseSlot | None:
    return find_slot(id(tensor)) or nursery_slot(tensor)
