"""Notices two ranks that wait for each other in the rendezvous of different sets of ranks.

That is what becomes of meshes that differ in their ranks, and of engines on overlapping meshes
that the ranks start in different orders. Neither rendezvous could end before its deadline. So a
rank that has waited for a while says in the job's store where it is, and reads the others' notes.
"""

import collections
import itertools
import json
import time
from collections.abc import Callable, Sequence

import torch.distributed as dist

from shardline import _native

# How often this process has come to a rendezvous of each set.
_visits: collections.Counter[tuple[int, ...]] = collections.Counter()
# Older notes may be from before a restart, since torchrun's store outlives the ranks.
_STARTED = time.time()


class CrossedWaits:
    """For one rendezvous. A rank that does not have to wait makes no use of the store."""

    def __init__(self, job_ranks: Sequence[int], call: str) -> None:
        self._ranks, self._own, self._call = tuple(job_ranks), dist.get_rank(), call
        _visits[self._ranks] += 1
        self._note = [self._ranks, _visits[self._ranks], call]
        self._is_noted = False
        self._store = dist.PrefixStore(
            "shardline/waits", dist.distributed_c10d._get_default_store()
        )
        self._turns = itertools.count(self._ranks.index(self._own) + 1)

    def look(self, has_come: Callable[[int], bool], place: int | None = None) -> str | None:
        """Reads one rank's note. Returns the error's text, if that rank waits for this one.

        Ranks go by their places in this rendezvous. Without `place`, each has its turn.
        """
        self._store.set(str(self._own), json.dumps([*self._note, time.time()]))
        self._is_noted = True
        place = next(self._turns) % len(self._ranks) if place is None else place
        other = self._ranks[place]
        note = self._store.get(str(other)) if self._store.check([str(other)]) else b""
        ranks, visit, call, when = json.loads(note) if note else ([], 0, "", 0)
        awaits_this = self._own in ranks and _visits[tuple(ranks)] < visit and when > _STARTED
        if not awaits_this or has_come(place):
            return None
        return (
            f"the ranks' meshes differ: rank {self._own} is in {self._call} with "
            f"{_native.name_ranks(list(self._ranks))}, but rank {other} is in {call} with "
            f"{_native.name_ranks(ranks)}. All ranks of a mesh must pass it, and must start the "
            "engines that they have in common in the same order"
        )

    def end(self) -> None:
        """When the ranks have met."""
        if self._is_noted:
            self._store.set(str(self._own), "")
            self._is_noted = False
