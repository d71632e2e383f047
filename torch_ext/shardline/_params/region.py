"""The part of a tensor that one rank has under tensor or expert parallelism."""

import dataclasses
import itertools

import torch

Range = tuple[int, int]  # The first index, and the one after the last.


@dataclasses.dataclass(frozen=True)
class Region:
    """A local tensor, as the elements of a whole one whose every index lies in a range.

    Along each dimension the local tensor has the ranges one after the other. A plain column shard
    has one range in each dimension, and a shard of two packed matrices has two in one of them.
    """

    shape: tuple[int, ...]  # Of the whole tensor.
    ranges: tuple[tuple[Range, ...], ...]  # For each dimension.

    @property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(sum(end - begin for begin, end in own) for own in self.ranges)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        """The local tensor. It may be a view of `whole`."""
        for dim, own in enumerate(self.ranges):
            parts = [whole.narrow(dim, begin, end - begin) for begin, end in own or [(0, 0)]]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return whole

    def paste(self, local: torch.Tensor, whole: torch.Tensor) -> None:
        """The reverse of `cut`: writes the local tensor into `whole`."""
        for box in itertools.product(*map(_slices, self.ranges)):
            whole[tuple(there for there, _ in box)].copy_(local[tuple(here for _, here in box)])


def _slices(ranges: tuple[Range, ...]) -> list[tuple[slice, slice]]:
    """Where each range is in the whole tensor, and in the local one."""
    ends = itertools.accumulate(end - begin for begin, end in ranges)
    pairs = zip(ranges, ends, strict=True)
    return [(slice(begin, end), slice(last - (end - begin), last)) for (begin, end), last in pairs]
