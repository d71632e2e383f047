"""The three places where an optimizer's state is sharded: the engine, shards, and whole tensors."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from shardline._native import State
from shardline._optim.classes import Classes
from shardline._optim.disk_state import DiskState
from shardline._optim.object_graph import MISSING, Decoder, Encoder, Graph, belongs_on
from shardline._optim.parts import Part
from shardline._optim.replication import broadcast_bytes, broadcast_data
from shardline._optim.state_view import Entry, StateStore
from shardline._params.handle import ParamHandle
from shardline._params.partition import Partition
from shardline._params.partitioned_tensor import PartitionedTensor
from shardline._runtime.edits import digest_of
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import from_capsule, to_capsule
from shardline._util.checksum import checksum
from shardline._util.freed_memory import return_freed_memory


def _name(handle: ParamHandle, key: object = "optimizer state") -> str:
    return f"the {key} of {handle.label}"


def _cut(value: torch.Tensor, like: Partition) -> tuple[torch.Tensor, int]:
    """This rank's elements of a tensor that the user has assigned, and a digest of it."""
    # Also for another engine's state, which can no longer be gathered if that has been destroyed.
    if (other := _partition(value)) is not None and _layout(other) == _layout(like):
        return other.load(), digest_of(other.name, other.digest)
    whole = value.detach().to_dense()
    whole = whole if type(whole) is torch.Tensor else whole.clone()
    return like.own_part(whole).clone(), checksum(whole)


def _layout(partition: Partition) -> tuple[int, int, int]:
    ranks = partition.handle.owner_ranks
    return ranks.index(partition.handle.runtime.rank), len(ranks), partition.handle.shape.numel()


def _partition(value: Any) -> Partition | None:
    """That of a tensor which stands for all of it, in the parameter's shape."""
    if isinstance(value, PartitionedTensor) and value.is_contiguous():
        return value._partition if value.shape == value._partition.handle.shape else None
    return None


def widened(tensor: torch.Tensor, handle: ParamHandle) -> torch.Tensor:
    """State that was made like a 16-bit parameter goes with its fp32 master."""
    return tensor.float() if tensor.dtype == handle.dtype else tensor


class _Moment(Partition):
    def __init__(self, handle: ParamHandle, key: str, state: State) -> None:
        super().__init__(handle, _name(handle, key))
        self._state = state

    def read(self) -> torch.Tensor:
        own = self.handle.native.read_state(self.handle.index, self._state, False)
        return self.none() if own is None else from_capsule(own, torch.float32)

    def write(self, own: torch.Tensor) -> None:
        capsule = to_capsule(own.to(self.handle.device, torch.float32))
        self.handle.native.write_state(self.handle.index, self._state, capsule, False)


class EngineStore(StateStore):
    """For a fused update. `keys` are torch's names for the engine's arrays."""

    def __init__(self, keys: dict[str, State]) -> None:
        # What the user has put into entries beside the optimizer's own keys.
        self.extras: dict[ParamHandle, Entry] = {}
        self.keys = keys
        self._has_step = "exp_avg_sq" in keys  # Only Adam counts its steps.
        self._moments = weakref.WeakValueDictionary[tuple[ParamHandle, str], _Moment]()
        self._steps = weakref.WeakValueDictionary[ParamHandle, torch.Tensor]()
        self._assigned: set[ParamHandle] = set()  # These have state even at step 0.

    def note_assigned(self, handle: ParamHandle) -> None:
        """The engine's state for the parameter has been written directly."""
        self._assigned.add(handle)

    def _count(self, handle: ParamHandle) -> int | None:
        """The steps that the parameter has had, or None if it has no state."""
        steps = handle.native.read_steps(handle.index)
        return steps if steps or handle in self._assigned else None

    def _moment(self, handle: ParamHandle, key: str) -> _Moment:
        return self._moments.setdefault((handle, key), _Moment(handle, key, self.keys[key]))

    def tensor(self, handle: ParamHandle, key: str) -> torch.Tensor:
        """It stands for one of the engine's arrays."""
        return PartitionedTensor.of(self._moment(handle, key), torch.float32)

    def _is_own(self, handle: ParamHandle, key: str, value: Any) -> bool:
        return _partition(value) is self._moments.get((handle, key), MISSING)

    def show(self, handle: ParamHandle, entry: Entry) -> None:
        if (steps := self._count(handle)) is None:
            entry.clear()
        else:
            for key in entry.keys() - {"step", *self.keys}:
                del entry[key]
            if self._has_step:
                new = torch.zeros((), dtype=torch.float32, device="cpu")
                entry["step"] = self._steps.setdefault(handle, new).fill_(steps)
            for key in self.keys:
                if not self._is_own(handle, key, entry.get(key)):
                    entry[key] = self.tensor(handle, key)
        entry |= self.extras.get(handle, {})

    def has(self, handle: ParamHandle) -> bool:
        return self._count(handle) is not None

    def is_copy(self, handle: ParamHandle, value: Any) -> bool:
        return value is self._steps.get(handle, MISSING)

    def take(self, entries: dict[ParamHandle, Entry]) -> None:
        counts = {handle: self._checked_count(handle, entry) for handle, entry in entries.items()}
        changed = [
            (handle, key)
            for handle, entry in entries.items()
            for key in self.keys
            if not self._is_own(handle, key, entry.get(key))
        ]
        # All of them first, since one's old values may be another's new ones.
        for place in changed:
            if (kept := self._moments.pop(place, None)) is not None:
                kept.freeze()
        for handle, key in changed:
            moment = self._moment(handle, key)
            if (value := entries[handle].get(key)) is not None:
                moment.store(*_cut(value, moment))
            elif self._count(handle) is not None:
                moment.store(moment.none().new_zeros(moment.count), 0)
        for handle, entry in entries.items():
            self._take_count(handle, entry, counts[handle])
            own = {*self.keys, *["step"] * self._has_step}
            self.extras[handle] = {key: value for key, value in entry.items() if key not in own}
            if not self.extras[handle]:
                del self.extras[handle]

    def check(self, handle: ParamHandle, entry: Entry) -> None:
        self._checked_count(handle, entry)

    def _checked_count(self, handle: ParamHandle, entry: Entry) -> int | None:
        needed = [*self.keys, *["step"] * self._has_step]
        absent = [key for key in needed if entry.get(key) is None]
        if absent == needed:
            return None
        if absent:
            raise ValueError(
                f"{_name(handle)} lacks {absent[0]!r}. To start anew, delete its whole entry"
            )
        for key in self.keys:
            if not torch.is_tensor(entry[key]) or entry[key].shape != handle.shape:
                shape = list(handle.shape)
                raise ValueError(f"{_name(handle, key)} must be a tensor of the shape {shape}")
        present = self._count(handle) or 0
        if not self._has_step:
            return max(present, 1)  # The first step would ignore the buffer.
        if self.is_copy(handle, step := entry["step"]) and step == step.new_tensor(present):
            return present  # It may have more digits than fp32.
        if not (float(step).is_integer() and step >= 0):
            raise ValueError(f"{_name(handle, 'step')} must be a count, not {float(step)}")
        return int(step)

    def _take_count(self, handle: ParamHandle, entry: Entry, count: int | None) -> None:
        if not self.is_copy(handle, entry.get("step")):
            self._steps.pop(handle, None)
        if count != self._count(handle):
            handle.native.write_steps(handle.index, count or 0)
            self._assigned.add(handle) if count == 0 else self._assigned.discard(handle)
            handle.runtime.edits.note(_name(handle, "step"), count or 0)

    def forget(self, handles: list[ParamHandle]) -> None:
        for handle in handles:
            self.extras.pop(handle, None)
            self._assigned.discard(handle)

    def restore(self, entries: dict[ParamHandle, Entry]) -> None:
        """An optimizer's own step has left its moments in them: whole, or this rank's elements."""
        for handle, entry in entries.items():
            for key in self.keys:
                if (value := entry.pop(key, None)) is not None:
                    moment = self._moment(handle, key)
                    own = moment.own_part(value) if value.shape == handle.shape else value
                    if moment.count:
                        moment.write(own)
                    handle.native.write_steps(handle.index, int(entry.get("step", 1)))
            if entry:
                self.extras[handle] = entry

    def close(self) -> None:
        for moment in list(self._moments.values()):
            moment.freeze()
        self._moments.clear()
        self.extras.clear()


class OwnStore(StateStore):
    """For an optimizer that runs its own step. `entries` are what that step sees on this rank."""

    def __init__(self, device: torch.device) -> None:
        self.entries: dict[ParamHandle, Entry] = {}
        self._device = device

    def _placed(self, handle: ParamHandle, tensor: torch.Tensor) -> torch.Tensor:
        moves = tensor.dim() > 0 and belongs_on(tensor, tensor.device)
        return widened(tensor, handle).to(self._device if moves else tensor.device)

    def check(self, handle: ParamHandle, entry: Entry) -> None:
        """Only the optimizer knows what its step needs."""

    def has(self, handle: ParamHandle) -> bool:
        return bool(self.entries.get(handle))

    def note_used(self, handles: list[ParamHandle]) -> None:
        """A step or a checkpoint may have given them state."""

    def forget(self, handles: list[ParamHandle]) -> None:
        for handle in handles:
            self.entries.pop(handle, None)

    def restore(self, entries: dict[ParamHandle, Entry]) -> None:
        self.take(entries)

    def close(self) -> None:
        self.entries.clear()


class _Shard(Partition):
    def __init__(self, handle: ParamHandle, key: str, own: torch.Tensor) -> None:
        super().__init__(handle, _name(handle, key))
        self.own = own

    def read(self) -> torch.Tensor:
        return self.own.to(self.handle.device, copy=True)

    def write(self, own: torch.Tensor) -> None:
        self.own.copy_(own)


class ShardStore(OwnStore):
    """Each rank has its elements of every tensor. All have the whole state of a scalar."""

    # Where the tensors of `entries` may rest, under their handles.
    disk: DiskState | None = None

    def load(self, handles: Iterable[ParamHandle]) -> None:
        """Must come before any use of the values in their `entries`."""
        if self.disk is not None:
            for handle in handles:
                self.disk.load(handle)

    def rest(self, handles: Iterable[ParamHandle], entries: dict[ParamHandle, Entry]) -> None:
        """`entries` are its own, or are about to be."""
        if self.disk is not None:
            for handle in handles:
                self.disk.store_item(handle, _name(handle), entries, handle)

    @contextlib.contextmanager
    def in_memory(self, handles: list[ParamHandle]) -> Iterator[None]:
        self.load(handles)
        yield
        self.rest(handles, self.entries)
        if self.disk is not None:  # glibc rarely reuses the gaps for the next batch.
            return_freed_memory(self._device)

    def close(self) -> None:
        super().close()
        self.disk = None

    def show(self, handle: ParamHandle, entry: Entry) -> None:
        self.load([handle])
        count = handle.native.own_elements(handle.index)[1]

        def shown(key: str, value: Any) -> Any:
            if not (handle.shape and torch.is_tensor(value) and value.shape == (count,)):
                return value
            if isinstance(old := _partition(before.get(key)), _Shard) and old.own is value:
                return before[key]
            return PartitionedTensor.of(_Shard(handle, key, value), value.dtype)

        before = dict(entry)
        entry.clear()
        entry |= _map_entry(shown, self.entries.get(handle, {}))

    def check(self, handle: ParamHandle, entry: Entry) -> None:
        count = handle.native.own_elements(handle.index)[1]
        for key, old in self.entries.get(handle, {}).items():
            is_shard = handle.shape and torch.is_tensor(old) and old.shape == (count,)
            if (
                is_shard
                and torch.is_tensor(value := entry.get(key))
                and value.shape != handle.shape
            ):
                shape = list(handle.shape)
                raise ValueError(f"{_name(handle, key)} must be a tensor of the shape {shape}")

    def take(self, entries: dict[ParamHandle, Entry]) -> None:
        for handle, entry in entries.items():
            self.check(handle, entry)
        for handle, entry in entries.items():
            self.entries[handle] = self._own_entry(handle, entry)

    def _own_entry(self, handle: ParamHandle, entry: Entry) -> Entry:
        digests: list[object] = []

        def own(key: str, value: Any) -> Any:
            if isinstance(shard := _partition(value), _Shard) and shard.handle is handle:
                digests.append(shard.name)
                return shard.own
            if not torch.is_tensor(value):
                digests.append(value if isinstance(value, int | float | str) else None)
                return value
            if handle.shape and value.shape == handle.shape:
                value, digest = _cut(value, _Shard(handle, key, value))
            else:
                value = value.clone() if isinstance(value, PartitionedTensor) else value
                digest = checksum(value)
            digests.append(digest)
            return self._placed(handle, value)

        result = _map_entry(own, entry)
        if _summary(result) != _summary(self.entries.get(handle, {})):
            handle.runtime.edits.note(_name(handle), digest_of(list(entry), digests), handle.pieces)
        return result


def _map_entry(function: Callable[[str, Any], Any], entry: Entry) -> Entry:
    """Applies it to each key and its value, or to each value in the key's lists and dicts."""
    return {
        key: pytree.tree_map(lambda leaf, key=key: function(key, leaf), value)
        for key, value in entry.items()
    }


def _summary(entry: Entry) -> list[object]:
    """It differs once a value has been assigned or deleted."""
    leaves = pytree.tree_leaves(entry)
    return [*entry, *(leaf if isinstance(leaf, int | float) else id(leaf) for leaf in leaves)]


class OwnerStore(ShardStore):
    """One rank has all of a parameter's state. The others get copies while its entry is open.

    The state of a part that is cut is sharded, as in the base class.
    """

    def __init__(
        self,
        runtime: Runtime,
        device: torch.device,
        classes: Classes,
        parts: Mapping[ParamHandle, Part],
    ) -> None:
        super().__init__(device)
        self._runtime, self._classes, self._parts = runtime, classes, parts
        self._used: set[ParamHandle] = set()

    def has(self, handle: ParamHandle) -> bool:
        return handle in self._used

    def note_used(self, handles: list[ParamHandle]) -> None:
        self._used.update(handles)

    def show(self, handle: ParamHandle, entry: Entry) -> None:
        """Collective."""
        if self._parts[handle].cut:
            super().show(handle, entry)
            return
        self.load([handle])
        runtime, owner, label = self._runtime, self._parts[handle].owner, _name(handle)
        own = self.entries.get(handle, {})
        graph = Encoder(self._classes, device=self._device).graph(own)
        described = graph.root, graph.nodes, [raw.numel() for raw in graph.storages]
        root, nodes, sizes = broadcast_data(runtime, described, owner, label)
        if runtime.rank != owner:
            storages = [torch.empty(n, dtype=torch.uint8, device=self._device) for n in sizes]
            graph = Graph(root, nodes, storages)
        for raw in graph.storages if runtime.ranks > 1 else ():
            broadcast_bytes(runtime, raw, owner, label)
        if runtime.rank != owner:
            own = Decoder(graph, self._classes, self._device, lambda _: MISSING).decode(root)
            for key, value in own.items():  # The user may hold the tensor itself.
                if torch.is_tensor(old := entry.get(key)) and torch.is_tensor(value):
                    alike = (old.shape, old.dtype) == (value.shape, value.dtype)
                    own[key] = old.copy_(value) if alike else value
        entry.clear()
        entry |= own

    def check(self, handle: ParamHandle, entry: Entry) -> None:
        if self._parts[handle].cut:
            super().check(handle, entry)

    def take(self, entries: dict[ParamHandle, Entry]) -> None:
        super().take({h: entry for h, entry in entries.items() if self._parts[h].cut})
        for handle, entry in entries.items():
            self._used.add(handle) if entry else self._used.discard(handle)
            if self._parts[handle].cut:
                continue
            before = self.entries.get(handle, {})
            for key, value in entry.items():
                if torch.is_tensor(value) and value is not before.get(key):
                    plain = value.clone() if isinstance(value, PartitionedTensor) else value
                    entry[key] = self._placed(handle, plain)
            tensors = filter(torch.is_tensor, pytree.tree_leaves(entry))
            digest = digest_of(list(entry), [checksum(tensor) for tensor in tensors])
            self._runtime.edits.note(_name(handle), digest)
            if self._runtime.rank == self._parts[handle].owner:
                self.entries[handle] = dict(entry)

    def is_copy(self, handle: ParamHandle, value: Any) -> bool:
        part = self._parts[handle]
        return torch.is_tensor(value) and not part.cut and self._runtime.rank != part.owner

    def agree(self, held: list[bool]) -> list[bool]:
        flags = self._runtime.native.exchange([*held], "the optimizer's state that is in use")
        return [any(flags[place :: len(held)]) for place in range(len(held))]
