"""Lets the ranks talk through torch's store, which works before and after any transport does."""

import contextlib
import json
import socket
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from shardline import _native
from shardline._job import default_group
from shardline._job.attempt import Attempt
from shardline._job.health.failure import Failure, Kind, RankState, not_reached

_LOOK_S = 0.5


class Rendezvous:
    """A group of ranks, and the part of its store that belongs to one collective `call`.

    Start-up hands it down, and all below knows the group only through it. Ranks are the group's
    own, from 0. Errors call them by `job_ranks`. A group's ranks must make their rendezvous in the
    same order, since each finds its part of the store by counting its own. The first thing that
    they do in one is an `exchange`.
    """

    def __init__(self, store: dist.Store, rank: int, job_ranks: Sequence[int], call: str) -> None:
        self.rank = rank
        self.size = len(job_ranks)
        self.job_ranks = list(job_ranks)
        self._call = call
        self._group_store = store
        self._has_met = False
        with self.naming_a_lost_store():
            self._attempt = Attempt(store, rank)
            self.store = self._attempt.store()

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
            if not self._has_met:
                self._attempt.answer(missing)
            time.sleep(pause)
            pause = min(2 * pause, 0.1)
        else:
            missing = []
        ranks = sorted(set(range(self.size)) - set(missing))
        values = self.store.multi_get([keys[rank] for rank in ranks]) if ranks else []
        return {rank: json.loads(value) for rank, value in zip(ranks, values, strict=True)}

    def exchange(self, topic: str, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value, in rank order."""
        deadline = time.monotonic() + timeout_s
        with self.naming_a_lost_store():
            if not self._has_met:
                self._await_attempt(timeout_s)
            self.post(topic, value)
            values = self.collect(topic, deadline - time.monotonic(), self.departed)
        if missing := [rank for rank in range(self.size) if rank not in values]:
            raise dist.DistBackendError(self.absence(missing, timeout_s).describe())
        self._has_met = True
        return list(values.values())

    def _await_attempt(self, timeout_s: float) -> None:
        deadline, pause = time.monotonic() + timeout_s, 0.001
        while not self._attempt.is_known():
            if time.monotonic() >= deadline or (pause == _LOOK_S and self.departed([0])):
                raise dist.DistBackendError(self.absence([0], timeout_s).describe())
            time.sleep(pause)
            pause = min(1.5 * pause, _LOOK_S)
        self.store = self._attempt.store()

    def departed(self, ranks: Iterable[int]) -> list[int]:
        """The job's numbers of those that are known to have exited."""
        return default_group.departed([self.job_ranks[rank] for rank in ranks])

    def absence(self, missing: list[int], timeout_s: float, *, exited: bool = False) -> Failure:
        """Of ranks that this one has waited for. `exited` says that they are not merely late."""
        waiter = RankState(self.job_ranks[self.rank], self._call)
        absent = [self.job_ranks[rank] for rank in missing]
        if gone := self.departed(missing) or (absent if exited else []):
            return Failure(Kind.EXIT, [RankState(rank) for rank in gone], waiter)
        return not_reached(absent, waiter, timeout_s)

    @contextlib.contextmanager
    def naming_a_lost_store(self) -> Iterator[None]:
        """torch's error names nobody. The store is served by the job's rank 0, or its launcher."""
        try:
            yield
        except dist.DistNetworkError as error:
            waiter = RankState(self.job_ranks[self.rank], self._call)
            gone = default_group.departed(sorted({0, *self.job_ranks})) or [0]
            failure = Failure(Kind.EXIT, list(map(RankState, gone)), waiter, store_lost=True)
            raise dist.DistBackendError(failure.describe()) from error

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
