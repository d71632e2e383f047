"""Averages a rank's gradient shards with those of the same rank in the other replicas."""

import dataclasses
from collections.abc import Callable, Iterator

import torch

from shardline._replicas.quorum import Quorum
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import from_capsule, to_capsule

_MOST_ELEMENTS = 1 << 22


@dataclasses.dataclass(frozen=True)
class Gradients:
    """Which parameters have one, by their indices."""

    present: Callable[[], list[int]]
    zeroed: list[int]  # These are to have one even if no pass has given them any.
    show: Callable[[list[int]], None]  # Adds to those that are present.


class Averager:
    """Its bucket is all the memory that it keeps. A larger shard travels by itself."""

    def __init__(self, runtime: Runtime) -> None:
        self._native, self._device = runtime.native, runtime.device
        self._counts = [self._count(index) for index in range(len(runtime.names))]
        size = min(runtime.options.reduce_bucket_size, _MOST_ELEMENTS, sum(self._counts))
        with torch.inference_mode(False):
            self._bucket = self._empty(size)

    def _count(self, index: int) -> int:
        return self._native.own_elements(index)[1]

    def _empty(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.float32, device=self._device)

    def run(self, quorum: Quorum, gradients: Gradients | None, contributors: int) -> None:
        """Collective. Without `gradients` this replica only adds zeros.

        A bucket is written back only once it has arrived whole. So after a failure each gradient
        is this replica's or an average, and averaging again among those left makes them the same.
        """
        flags = torch.zeros(len(self._counts), dtype=torch.int32, device="cpu")
        flags[gradients.present() + gradients.zeroed if gradients else []] = 1
        flags = flags.to(self._device)
        # Either all ranks of a replica have a parameter's gradient, or none has.
        if not quorum.everywhere(quorum.sum(flags)):
            return
        indices = [index for index, flag in enumerate(flags.tolist()) if flag]
        if gradients:
            added = sorted(set(indices).difference(gradients.present()))
            for index in added:
                zeros = self._empty(self._counts[index]).zero_()
                self._native.write_gradient(index, to_capsule(zeros))
            gradients.show(added)
        for members in self._buckets(indices):
            counts = [self._counts[index] for index in members]
            size = sum(counts)
            bucket = self._bucket[:size] if size <= len(self._bucket) else self._empty(size)
            pieces = dict(zip(members, bucket.split(counts), strict=True))
            for index, piece in pieces.items():
                own = self._native.read_gradient(index, False) if gradients else None
                piece.zero_() if own is None else piece.copy_(from_capsule(own, torch.float32))
            if not quorum.sum(bucket):
                return
            for index, piece in pieces.items() if gradients else ():
                self._native.write_gradient(index, to_capsule(piece / contributors))

    def _buckets(self, indices: list[int]) -> Iterator[list[int]]:
        members: list[int] = []
        size = 0
        for index in filter(self._counts.__getitem__, indices):
            if members and size + self._counts[index] > len(self._bucket):
                yield members
                members, size = [], 0
            members.append(index)
            size += self._counts[index]
        if members:
            yield members
