"""Notices what happens to parameters behind the engine's back, and mends it or raises."""

import torch
from torch import nn

from shardline._adoption import reattach_hooks, whole_weight
from shardline._sharded_tensor import ShardedTensor
from shardline._slot import Slot


class Watch:
    def __init__(self, model: nn.Module, slots: list[Slot]) -> None:
        self._model = model
        self._slots = slots
        self._wholes = {slot: whole_weight(slot) for slot in slots if not slot.sharded}
        self._identities = {slot: slot.param._cdata for slot in slots if slot.sharded}
        self._homes = self._find_homes()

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


def _replaced(slot: Slot) -> RuntimeError:
    return RuntimeError(
        f"{slot.name!r} was replaced, or given another shape, dtype or device, after initialize. "
        "Change the model before initialize, or write into the parameter with `copy_`"
    )
