"""Keeps the ranks of a restarted job from reading what their predecessors left in the store.

torchrun's store outlives them, with their addresses. Its count of restarts cannot set the attempts
apart, because each host counts only its own failures. So each process has a random name, and a
group's keys go under that of its rank 0, which the others ask for under their own.
"""

import functools
import os
import uuid
from collections.abc import Iterable

import torch.distributed as dist


def store_is_reused() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


class Attempt:
    """Finds the part of a group's store for this rank's next rendezvous. Nothing here waits."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store = dist.PrefixStore("shardline", store)
        self._rank = rank
        self._name = _process_name(os.getpid()) if store_is_reused() else ""
        self._number = self._store.add(f"calls/{self._name}/{rank}", 1)
        if self._name and rank != 0:
            self._store.set(f"asks/{rank}", self._name)

    def is_known(self) -> bool:
        """Whether rank 0 has answered, or need not."""
        return not self._name or self._rank == 0 or self._store.check([f"answer/{self._name}"])

    def store(self) -> dist.Store:
        """Until `is_known`, it is a part that no other rank reads."""
        name = self._name
        if name and self._rank != 0 and self.is_known():
            name = self._store.get(f"answer/{name}").decode()
        return dist.PrefixStore(f"{name}/{self._number}", self._store)

    def is_asked(self) -> bool:
        """Whether other ranks may be waiting for this one's `answer`."""
        return bool(self._name) and self._rank == 0

    def answer(self, ranks: Iterable[int]) -> None:
        """Rank 0 calls it while it waits for `ranks`. A question may still be a predecessor's."""
        for key in (f"asks/{rank}" for rank in ranks):
            if self._store.check([key]):
                self._store.set(f"answer/{self._store.get(key).decode()}", self._name)


@functools.cache
def _process_name(pid: int) -> str:
    """A forked child gets another."""
    return uuid.uuid4().hex
