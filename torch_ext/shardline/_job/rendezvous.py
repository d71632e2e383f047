"""Lets the ranks talk through torch's store, which works before and after any transport does."""

import contextlib
import json
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch.distributed as dist

from shardline import _native
from shardline._job.attempt import attempt_prefix
from shardline._job.health.failure import Failure, Kind, RankState, not_reached

_LOOK_S = 0.5


class Rendezvous:
    """A group of ranks, and the part of its store that belongs to one collective `call`.

    Start-up hands it down, and all below knows the group only through it. Ranks are the group's
    own, from 0. Errors call them by `job_ranks`. A group's ranks must make their rendezvous in the
    same order, since each finds its part of the store by counting its own.
    """

    def __init__(self, store: dist.Store, rank: int, job_ranks: Sequence[int], call: str) -> None:
        self.rank = rank
        self.size = len(job_ranks)
        self.job_ranks = list(job_ranks)
        self._call = call
        self._group_store = store
        store = dist.PrefixStore(f"shardline/{attempt_prefix()}", store)
        self.store = dist.PrefixStore(str(store.add(f"calls/{rank}", 1)), store)

    @classmethod
    def of_group(cls, group: dist.ProcessGroup | None, call: str) -> "Rendezvous":
        """For a process group that has this rank. As in torch, None stands for the default one."""
        if group is None:
            group = dist.distributed_c10d._get_default_group()
        store = dist.distributed_c10d._get_process_group_store(group)
        return cls(store, dist.get_rank(group), dist.get_process_group_ranks(group), call)

    def again(self, call: str) -> "Rendezvous":
        """The same group, for another call."""
        return Rendezvous(self._group_store, self.rank, self.job_ranks, call)

    def name(self, ranks: Iterable[int]) -> str:
        """As in "rank 1, 3"."""
        return _native.name_ranks([self.job_ranks[rank] for rank in ranks])

    def post(self, topic: str, value: Any) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def collect(
        self, topic: str, timeout_s: float, give_up: Callable[[list[int]], object] | None = None
    ) -> dict[int, Any]:
        """What each rank has posted, once all have or the time is up.

        Now and then `give_up` gets the missing ranks, and may end the wait.
        """
        keys = [f"{topic}/{rank}" for rank in range(self.size)]
        missing = list(range(self.size))
        deadline, next_look = time.monotonic() + timeout_s, time.monotonic() + _LOOK_S
        pause = 0.001
        while not self.store.check(keys):
            if (now := time.monotonic()) >= min(deadline, next_look):
                missing = [rank for rank in missing if not self.store.check([keys[rank]])]
                if now >= deadline or (give_up and give_up(missing)):
                    break
                next_look = time.monotonic() + _LOOK_S
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
        else:
            missing = []
        ranks = sorted(set(range(self.size)) - set(missing))
        values = self.store.multi_get([keys[rank] for rank in ranks]) if ranks else []
        return {rank: json.loads(value) for rank, value in zip(ranks, values, strict=True)}

    def exchange(self, topic: str, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value, in rank order."""
        self.post(topic, value)
        values = self.collect(topic, timeout_s, self._departed)
        if len(values) == self.size:
            return list(values.values())
        missing = [rank for rank in range(self.size) if rank not in values]
        waiter = RankState(self.job_ranks[self.rank], self._call)
        if departed := self._departed(missing):
            failure = Failure(Kind.EXIT, [RankState(rank) for rank in departed], waiter)
        else:
            failure = not_reached((self.job_ranks[rank] for rank in missing), waiter, timeout_s)
        raise dist.DistBackendError(failure.describe())

    def map_hosts(self, timeout_s: float, *, gloo_only: bool = False) -> _native.HostMap:
        """Collective. Which ranks share memory. With `gloo_only` none do."""
        own = uuid.uuid4().hex, _native.own_host_id(socket.gethostname())
        names, host_ids = zip(*self.exchange("hosts", own, timeout_s), strict=True)
        return _native.HostMap(names[0], host_ids, not gloo_only)

    def leave(self) -> None:
        """Before raising on all ranks: rank 0 may host the store, which the others still read."""
        with contextlib.suppress(RuntimeError):
            self.post("left", True)
            if self.job_ranks[self.rank] == 0:
                self.collect("left", timeout_s=2)

    def _departed(self, ranks: list[int]) -> list[int]:
        """The job's numbers of those that have exited, if the default group is Shardline's."""
        if (connection := getattr(dist.group.WORLD, "_connection", None)) is None:
            return []
        return list(connection.departed(self.job_ranks[rank] for rank in ranks))
