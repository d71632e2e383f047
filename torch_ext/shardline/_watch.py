"""Notices what happens to parameters behind the engine's back, and mends it or raises."""

import ctypes
import zlib

import torch
from torch import nn

from shardline import _native
from shardline._adoption import whole_weight
from shardline._sharded_tensor import ShardedTensor, reattach_hooks
from shardline._slot import Slot


class Watch:
    def __init__(self, model: nn.Module, slots: list[Slot]) -> None:
        self._model = model
        self._slots = slots
        self._wholes = {slot: whole_weight(slot) for slot in slots if not slot.sharded}
        self._identities = {slot: slot.param._cdata for slot in slots if slot.sharded}
        self._homes = self._find_homes()
        self._versions = {slot: slot.param._version for slot in self._wholes}
        self._suspects: set[Slot] = set()

    def check(self) -> None:
        for slot in self._wholes:
            self.check_slot(slot)
        for slot in self._identities:
            self.check_slot(slot)
        if any(home.get(key) is not param for home, key, param in self._homes):
            self._homes = self._find_homes()

    def check_slot(self, slot: Slot) -> None:
        param = slot.param
        if slot.sharded:
            # Even a `model.to(...)` that changes nothing swaps the tensor inside the parameter.
            if param._cdata != self._identities[slot]:
                if not isinstance(param, ShardedTensor) or param._slot is not slot:
                    raise _replaced(slot)
                reattach_hooks(param)
                self._identities[slot] = param._cdata
            return
        whole = self._wholes[slot]
        if not param.is_set_to(whole) or param.dtype != slot.dtype:  # As after `param.data = x`.
            if (param.shape, param.dtype, param.device) != (slot.shape, slot.dtype, whole.device):
                raise _replaced(slot)
            whole.copy_(param.detach().clone())
            param.data = whole
            self.suspect(slot)

    def suspect(self, slot: Slot) -> None:
        """Says that the weight may have been written in a way that torch does not count."""
        if not slot.sharded:
            self._suspects.add(slot)

    def compare_writes(self, native: _native.Engine) -> None:
        """Collective. Whole weights that some rank has written must still be alike on all."""
        self._suspects.update(s for s, seen in self._versions.items() if s.param._version != seen)
        if not any(native.exchange([len(self._suspects)], "the search for writes")):
            return
        slots = list(self._wholes)
        flags = native.exchange([slot in self._suspects for slot in slots], "the list of writes")
        slots = [slot for i, slot in enumerate(slots) if any(flags[i :: len(slots)])]
        sums = native.exchange([_checksum(self._wholes[s]) for s in slots], "the check of writes")
        for i, value in enumerate(sums):
            rank, place = divmod(i, len(slots))
            if value != sums[place]:
                raise RuntimeError(
                    f"{slots[place].name!r} was written differently on rank {rank} and on rank 0. "
                    "Write it on every rank, or inside GatheredParameters with a modifier_rank"
                )
        self._suspects.clear()

    def accept_versions(self) -> None:
        """After the engine's own update."""
        self._versions = {slot: slot.param._version for slot in self._wholes}

    def _find_homes(self) -> list[tuple[dict[str, nn.Parameter | None], str, torch.Tensor]]:
        homes = [
            (module._parameters, key, param)
            for module in self._model.modules()
            for key, param in module._parameters.items()
            if param is not None
        ]
        in_model = {id(param) for _, _, param in homes}
        for slot in self._slots:
            if slot.param.requires_grad and id(slot.param) not in in_model:
                raise _replaced(slot)
        return list(homes)


def _checksum(whole: torch.Tensor) -> int:
    whole = whole.cpu()
    return zlib.crc32((ctypes.c_char * whole.nbytes).from_address(whole.data_ptr()))


def _replaced(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"{slot.name!r} was replaced, or given another shape, dtype or device, after initialize. "
        "Change the model before initialize, or write into the parameter with `copy_`"
    )
