"""Frees a GPU of the state that an optimizer keeps itself. zero/parking.h has the engine's."""

import weakref

import torch
from torch.utils import _pytree as pytree

from shardline._params.weight_aliases import count_users
from shardline._util.freed_memory import host_copy


class ParkedState:
    """Each tensor stays the same object, and is a CPU tensor meanwhile."""

    def __init__(self) -> None:
        self._parked: list[tuple[weakref.ref[torch.Tensor], torch.device]] = []

    def park(self, entries: list[object], pinned: bool) -> None:
        """A tensor that shares its memory stays, since it would come apart from the others."""
        for leaf in pytree.tree_leaves(entries):
            is_plain = type(leaf) is torch.Tensor and leaf.layout is torch.strided
            if is_plain and leaf.is_cuda and count_users(leaf) == 1:
                device, leaf.data = leaf.device, host_copy(leaf, pinned)
                self._parked.append((weakref.ref(leaf), device))

    def unpark(self) -> None:
        while self._parked:
            reference, device = self._parked[-1]
            if (tensor := reference()) is not None:
                with torch.inference_mode(False):
                    tensor.data = tensor.data.to(device)
            self._parked.pop()
