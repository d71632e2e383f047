"""The attributes by which scripts know a parameter of stage 3."""

import enum

import torch

from shardline._params.base_handle import BaseHandle
from shardline._params.handle import ParamHandle
from shardline._params.memoryless import MemorylessTensor

_NAMES = ("ds_id", "ds_numel", "ds_shape", "ds_status")


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class StatusAttributes(MemorylessTensor):
    """For a sharded tensor."""

    @property
    def _handle(self) -> BaseHandle | None:
        return None

    @property
    def ds_id(self) -> int:
        return self._handle.index if self._handle else -1

    @property
    def ds_numel(self) -> int:
        return self.numel()

    @property
    def ds_shape(self) -> torch.Size:
        return self.shape

    @property
    def ds_status(self) -> ZeroParamStatus:
        gathered = self._handle and self._handle.contexts
        return ZeroParamStatus.AVAILABLE if gathered else ZeroParamStatus.NOT_AVAILABLE


def mark_whole_parameters(handles: list[ParamHandle], stage: int) -> None:
    for handle in handles:
        for name in _NAMES:
            vars(handle.param).pop(name, None)
        if stage == 3 and not handle.sharded and not handle.distribution:
            values = (handle.index, handle.shape.numel(), handle.shape, ZeroParamStatus.AVAILABLE)
            vars(handle.param).update(zip(_NAMES, values, strict=True))
