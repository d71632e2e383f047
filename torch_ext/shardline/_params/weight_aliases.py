"""Tensors of the user's that share a parameter's values, because they were assigned to its `.data`.

In PyTorch the two then have one memory, and a write to either shows in both. The engine cannot work
in the user's memory, so values are copied to and fro for as long as another tensor can see them.
"""

import collections
import itertools
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch

from shardline._params.memoryless import MemorylessTensor
from shardline._params.tensors import address_of, data_of, is_dense
from shardline._util.checksum import checksum

_K = TypeVar("_K", bound=Hashable)


class Alias:
    """The tensor that was assigned to a sharded parameter. Its values count, not the shards'."""

    def __init__(self, tensor: torch.Tensor, whole: torch.Tensor) -> None:
        """`whole` is the engine's flat weight, which has the same values."""
        self._tensor = data_of(tensor)
        self._agreed = checksum(whole)

    @property
    def tensor(self) -> torch.Tensor:
        if isinstance(self._tensor, MemorylessTensor):
            self._tensor = data_of(self._tensor._resolved())
        return self._tensor

    def values(self) -> torch.Tensor:
        """Flat and plain, for reading. Collective if the tensor is another sharded weight."""
        tensor = self.tensor
        plain = tensor.clone() if isinstance(tensor, MemorylessTensor) else tensor
        return plain.contiguous().view(-1)

    def has_changed(self) -> bool:
        """Whether it was written since the engine last had its values."""
        return checksum(self.values()) != self._agreed

    def pull(self, whole: torch.Tensor) -> bool:
        """Brings the engine's flat weight up to date, and returns whether that changed it."""
        values = self.values()
        if (present := checksum(values)) == self._agreed:
            return False
        store(whole, values)
        self._agreed = present
        return True

    def push(self, whole: torch.Tensor) -> None:
        """After a write to the engine's flat weight."""
        if (present := checksum(whole)) != self._agreed:
            store(self.tensor, whole.view(self.tensor.shape))
            self._agreed = present


def store(target: torch.Tensor, values: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(values)


def can_be_written(tensor: torch.Tensor) -> bool:
    """An expanded tensor has no room for an update, so the parameter takes only its values."""
    return all(step or size == 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def count_users(tensor: torch.Tensor) -> int:
    """The number of tensors over its storage, itself included."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # Less Python's object for it.


def unshared(tensors: Mapping[_K, torch.Tensor]) -> list[_K]:
    """Those whose elements no other tensor and no other process can see."""
    by_storage = collections.defaultdict[int, dict[_K, torch.Tensor]](dict)
    for key, tensor in tensors.items():
        if not isinstance(tensor, MemorylessTensor) and not (tensor.is_cpu and tensor.is_shared()):
            by_storage[tensor.untyped_storage()._cdata][key] = tensor
    return [
        key
        for group in by_storage.values()
        if count_users(next(iter(group.values()))) == len(group) and not find_overlap(group)
        for key in group
    ]


def find_overlap(tensors: Mapping[_K, torch.Tensor]) -> tuple[_K, _K] | None:
    """Two that have elements in common."""
    ranges = [(address_of(t), t.nbytes, key) for key, t in tensors.items() if is_dense(t)]
    ranges.sort(key=lambda entry: entry[0])
    for ((space, start), size, key), (following, _, other) in itertools.pairwise(ranges):
        if following < (space, start + size):
            return key, other
    return None
