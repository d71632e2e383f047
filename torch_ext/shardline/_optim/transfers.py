"""Brings a batch's masters and gradients from the engine to an optimizer, and new weights back.

The shards of a part that travels go only to its owner, from the owner's own shard group. Each rank
gets back only its shard of the new weight. Either direction is one all-to-all for the whole batch,
on the engine's streams. The host waits for none, unless the optimizer works in its memory and the
engine on a GPU: then it waits for one copy in each direction.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from shardline._optim.masters import master_capsule
from shardline._optim.parts import Part
from shardline._params.handle import ParamHandle
from shardline._params.tensors import data_of
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import for_user, from_capsule, to_capsule

_Tensors = dict[ParamHandle, torch.Tensor]
_FLOAT_BYTES = torch.float32.itemsize


class Transfers:
    """`device` is the optimizer's. All ranks must make the same calls, with the same batches."""

    def __init__(
        self, runtime: Runtime, parts: Mapping[ParamHandle, Part], device: torch.device
    ) -> None:
        self._runtime, self._native = runtime, runtime.native
        self._parts, self._device = parts, device
        self.shard_lengths = self._native.shard_lengths()
        # Each run of this many ranks has all shards of the parts that travel, in order.
        self._shards = runtime.mesh.shard_size if runtime.options.stage > 0 else 1
        self._shard = runtime.rank % self._shards

    def fetch(self, batch: list[ParamHandle]) -> dict[ParamHandle, list[torch.Tensor]]:
        """The master and the gradient of each part that this rank updates, in memory of its own."""
        found = self._collect([handle for handle in batch if self._parts[handle].travels])
        for handle in batch:
            if not (part := self._parts[handle]).travels:
                found[handle] = self._read(handle, not part.cut, self._device.type != "cpu")
        flat = iter(_moved([tensor for pair in found.values() for tensor in pair], self._device))
        # Detached from the views in between, which would count as users of the memory.
        return {
            handle: [data_of(next(flat).view(self._parts[handle].shape)) for _ in pair]
            for handle, pair in found.items()
        }

    def hand_over(self, batch: list[ParamHandle], values: _Tensors) -> None:
        """Replaces the gradients by the new weights. `values` has those that `fetch` gave."""
        own = [handle for handle in batch if handle in values]
        flat = [values[handle].to(self._device, torch.float32).reshape(-1) for handle in own]
        new = dict(zip(own, _moved(flat, self._runtime.device), strict=True))
        shards = dict(self._distribute([h for h in batch if self._parts[h].travels], new))
        for handle in batch:
            first, count = self._native.own_elements(handle.index)
            if count and handle not in shards:
                is_cut = self._parts[handle].cut
                shards[handle] = new[handle] if is_cut else new[handle][first : first + count]
            if count:
                self._native.set_next_weight(handle.index, to_capsule(shards[handle]))

    def _read(self, handle: ParamHandle, whole: bool, as_torchs: bool) -> list[torch.Tensor]:
        def tensor(capsule: Any) -> torch.Tensor:
            if capsule is None:
                return self._empty(0)
            return (for_user if as_torchs else from_capsule)(capsule, torch.float32)

        gradient = tensor(self._native.read_gradient(handle.index, whole))
        return [tensor(master_capsule(handle, whole)), gradient]

    def _collect(self, batch: list[ParamHandle]) -> dict[ParamHandle, list[torch.Tensor]]:
        rank, ranks = self._runtime.rank, range(self._runtime.ranks)
        owned = self._by_owner(batch)
        if self._shards == 1 or not batch:
            return {h: self._read(h, False, self._device.type != "cpu") for h in owned[rank]}
        group = ranks[rank - self._shard :][: self._shards]
        sends = [2 * self._count(owned[r], self._shard) * (r in group) for r in ranks]
        receives = [2 * self._count(owned[rank], r % self._shards) * (r in group) for r in ranks]
        send = self._joined(
            [tensor for r in group for h in owned[r] for tensor in self._read(h, False, False)]
        )
        received = self._exchange(send, _in_a_row(sends), receives, "the shards", batch)
        del send
        # It has, for each shard and then for each parameter, the master and the gradient.
        counts = [self._count([h], shard) for shard in range(self._shards) for h in owned[rank]]
        pieces = received.split([2 * count for count in counts]) if counts else ()
        pairs = [piece.tensor_split(2) for piece in pieces]
        return {
            handle: [torch.cat([pair[i] for pair in pairs[at :: len(owned[rank])]]) for i in (0, 1)]
            for at, handle in enumerate(owned[rank])
        }

    def _distribute(
        self, batch: list[ParamHandle], new: _Tensors
    ) -> Iterator[tuple[ParamHandle, torch.Tensor]]:
        if not batch:
            return
        owned, shards = self._by_owner(batch), range(self._shards)
        own = owned[self._runtime.rank]
        send = self._joined([new[h][self._range(h, shard)] for shard in shards for h in own])
        # The replicas of a shard get the same piece.
        sends = _in_a_row([self._count(own, shard) for shard in shards])
        sends *= self._runtime.ranks // self._shards
        receives = [self._count(handles, self._shard) for handles in owned]
        received = self._exchange(send, sends, receives, "the new weights", batch)
        order = list(itertools.chain(*owned))
        counts = [self._count([handle], self._shard) for handle in order]
        yield from zip(order, received.split(counts), strict=True)

    def _exchange(
        self,
        send: torch.Tensor,
        sends: list[tuple[int, int]],
        counts: list[int],
        what: str,
        batch: list[ParamHandle],
    ) -> torch.Tensor:
        """Returns what the ranks have sent to this one, which is `counts` elements from each."""
        received = self._empty(sum(counts))
        label = f"the exchange of {what} of {batch[0].label} and {len(batch) - 1} more"
        size = sum(handle.shape.numel() for handle in batch) * _FLOAT_BYTES
        self._native.all_to_all(
            to_capsule(send), sends, to_capsule(received), _in_a_row(counts), size, label
        )
        return received

    def _by_owner(self, batch: list[ParamHandle]) -> list[list[ParamHandle]]:
        owned: list[list[ParamHandle]] = [[] for _ in range(self._runtime.ranks)]
        for handle in batch:
            owned[self._parts[handle].owner].append(handle)
        return owned

    def _range(self, handle: ParamHandle, shard: int) -> slice:
        length, numel = self.shard_lengths[handle.index], handle.shape.numel()
        return slice(min(shard * length, numel), min((shard + 1) * length, numel))

    def _count(self, handles: list[ParamHandle], shard: int) -> int:
        return sum((own := self._range(handle, shard)).stop - own.start for handle in handles)

    def _empty(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.float32, device=self._runtime.device)

    def _joined(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(tensors) if tensors else self._empty(0)


def _in_a_row(counts: list[int]) -> list[tuple[int, int]]:
    """The offsets and sizes, in bytes, of pieces of these many elements."""
    sizes = [count * _FLOAT_BYTES for count in counts]
    return list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))


def _moved(tensors: list[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Flat tensors on one device go to another in one copy, and so with one wait."""
    if not tensors or tensors[0].device.type == device.type:
        return tensors
    if len(tensors) == 1:
        return [tensors[0].to(device)]
    joined = torch.cat(tensors).to(device)
    return [piece.clone() for piece in joined.split([len(tensor) for tensor in tensors])]
