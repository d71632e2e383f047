"""Keeps the ranks' copies alike, for an optimizer that every rank runs on the whole model.

Each step starts from the same values, but a GPU's kernels may round differently each time. So after
a step all ranks take rank 0's tensors, and what differs before the next one is the user's doing.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._optim.classes import Classes
from shardline._optim.object_graph import Encoder, attributes
from shardline._optim.replication import broadcast_bytes
from shardline._params.handle import find_handle
from shardline._runtime.edits import digest_of
from shardline._runtime.runtime import Runtime
from shardline._util.checksum import checksum

_LABEL = "the comparison of the optimizer's results"
# Values or their digests, by the names that errors give them.
_Named = dict[str, Any]


class _Checksums:
    """Reads each piece of memory once, however many tensors are views of it."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[int, torch.Tensor]] = {}  # It keeps the memory, and so its id.

    def of(self, storages: list[torch.Tensor]) -> list[int]:
        keys = [raw.untyped_storage()._cdata for raw in storages]
        for key, raw in zip(keys, storages, strict=True):
            if key not in self._known:
                self._known[key] = checksum(raw), raw
        return [self._known[key][0] for key in keys]


class OptimizerCopies:
    def __init__(self, optimizers: list[Optimizer], classes: Classes, runtime: Runtime) -> None:
        self._optimizers, self._classes, self._runtime = optimizers, classes, runtime
        # The items of `state` and the attributes that the user has changed since the last step.
        self._written: _Named = {}
        self._assigned: _Named = {}
        # Once the ranks have been given different attributes, those are each rank's own.
        self._shares_attributes = True
        self.accept()

    def accept(self) -> None:
        """The present values are not of the user's writing."""
        self._record(_Checksums())

    def _record(self, sums: _Checksums) -> None:
        self._before = self._digests(self._state(), sums), self._digests(self._attributes(), sums)

    def note_writes(self) -> None:
        """Has the next comparison of writes include those to `state` since `accept`."""
        edits, sums = self._runtime.edits, _Checksums()
        written = _changes(self._before[0], self._digests(self._state(), sums))
        edits.forget(self._written)  # The user may have mended a write that was refused.
        self._written = written
        for name, digest in written.items():
            edits.note(name, digest or 0)
        self._assigned = _changes(self._before[1], self._digests(self._attributes(), sums))

    def unify(self, results: list[torch.Tensor]) -> None:
        """Collective, after a step. Gives all ranks rank 0's new weights and tensors."""
        groups = [{"": results}, self._state(), self._attributes()]
        storages = [self._encoder().graph(list(group.values())).storages for group in groups]
        sums = _Checksums()
        own = [digest_of(sorted(self._assigned.items()))]
        for raws in storages:
            own += [digest_of([len(r) for r in raws]), digest_of(sums.of(raws))]
        rows = self._runtime.native.exchange(own, _LABEL)
        assigned, *differ = (len(set(rows[place :: len(own)])) > 1 for place in range(len(own)))
        sizes, values = differ[::2], differ[1::2]
        if sizes[0] or sizes[1] or (assigned and values[0]):
            what = " or ".join(sorted(self._assigned)) or "an attribute or a group's value"
            raise RuntimeError(
                f"the optimizer's step gave different results on the ranks, so {what} is not the "
                "same on all of them. Make the same changes to the optimizer on every rank"
            )
        self._shares_attributes &= not (assigned or sizes[2])
        values[2] &= self._shares_attributes
        for raw in (raw for raws, d in zip(storages, values, strict=True) if d for raw in raws):
            broadcast_bytes(self._runtime, raw, 0, _LABEL)
        self._record(_Checksums() if any(values) else sums)

    def _encoder(self) -> Encoder:
        def outside(value: Any) -> Any:
            if torch.is_tensor(value) and (handle := find_handle(id(value))):
                return handle.name
            return any(value is member for member in self._optimizers) or None

        return Encoder(self._classes, outside)

    def _named(self) -> Iterator[tuple[str, Optimizer]]:
        for place, member in enumerate(self._optimizers):
            yield f"wrapped optimizer {place}" if place else "the optimizer", member

    def _state(self) -> _Named:
        found = {}
        for owner, member in self._named():
            for place, (key, entry) in enumerate(vars(member).get("state", {}).items()):
                handle = find_handle(id(key))
                label = handle.label if handle else repr(key) if type(key) is str else place
                if not isinstance(entry, dict):
                    found[f"{owner}'s state {label}"] = entry
                    continue
                for number, (name, value) in enumerate(entry.items()):
                    found[f"{owner}'s {name if type(name) is str else number} of {label}"] = value
        return found

    def _attributes(self) -> _Named:
        return {
            f"{owner}'s {name}": value
            for owner, member in self._named()
            for name, value in attributes(member).items()
            if name != "state"
        }

    def _digests(self, values: _Named, sums: _Checksums) -> _Named:
        graphs = ((name, self._encoder().graph(value)) for name, value in values.items())
        return {
            name: digest_of(list(_flat([graph.root, graph.nodes])), sums.of(graph.storages))
            for name, graph in graphs
        }


def _flat(values: Iterable[Any]) -> Iterator[Any]:
    """A graph's leaves, in a form whose text is whole and does not depend on the rank."""
    for value in values:
        if isinstance(value, list | dict):
            yield from _flat(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, torch.device):
            yield value.type
        else:
            yield zlib.crc32(value.tobytes()) if hasattr(value, "tobytes") else value


def _changes(before: _Named, now: _Named) -> _Named:
    return {name: now.get(name) for name in {*before, *now} if before.get(name) != now.get(name)}
