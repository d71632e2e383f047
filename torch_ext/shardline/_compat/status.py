"""The attributes by which scripts know a parameter of stage 3."""

import enum

import torch

from shardline._slot import BaseSlot, Slot

_NAMES = ("ds_id", "ds_numel", "ds_shape", "ds_status")


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class StatusAttributes(torch.Tensor):
    """For a sharded tensor."""

    @property
    def _slot(self) -> BaseSlot | None:
        return None

    @property
    def ds_id(self) -> int:
        return self._slot.index if self._slot else -1

    @property
    def ds_numel(self) -> int:
        return self.numel()

    @property
    def ds_shape(self) -> torch.Size:
        return self.shape

    @property
    def ds_status(self) -> ZeroParamStatus:
        gathered = self._slot and self._slot.contexts
        return ZeroParamStatus.AVAILABLE if gathered else ZeroParamStatus.NOT_AVAILABLE


def mark_whole_parameters(slots: list[Slot], stage: int) -> None:
    for slot in slots:
        for name in _NAMES:
            vars(slot.param).pop(name, None)
        if stage == 3 and not slot.sharded:
            values = (slot.index, slot.shape.numel(), slot.shape, ZeroParamStatus.AVAILABLE)
            vars(slot.param).update(zip(_NAMES, values, strict=True))
