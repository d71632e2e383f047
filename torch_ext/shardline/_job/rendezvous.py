"""Lets the ranks talk through torch's store, which works before and after any transport does."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import socket
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from shardline import _native
from shardline._job import default_group
from shardline._job.attempt import Attempt
from shardline._job.crossed_waits import CrossedWaits
from shardline._job.health.failure import Failure, Kind, RankState, not_reached

_LOOK_S = 0.5
# How long the ranks wait for the one that works out the end of an exchange.
_JUDGE_S = 5.0


def pauses() -> Iterator[float]:
    """Gives the time again and again, after ever longer sleeps."""
    pause = 0.001
    while True:
        yield time.monotonic()
        time.sleep(pause)
        pause = min(1.5 * pause, 0.1)


class Rendezvous:
    """A group of ranks, and the part of its store that belongs to one collective `call`.

    Start-up hands it down, and all below knows the group only through it. Ranks are the group's
    own, from 0. Errors call them by `job_ranks`. A group's ranks must make their rendezvous in the
    same order, since each finds its part of the store by counting its own. The first thing that
    they do in one is an `exchange` or a `combine`.

    One server answers all ranks. So only one of them at a time should read a key of each rank.
    """

    def __init__(self, store: dist.Store, rank: int, job_ranks: Sequence[int], call: str) -> None:
        self.rank = rank
        self.size = len(job_ranks)
        self.job_ranks = list(job_ranks)
        self._call = call
        self._group_store = store
        self._has_met = False
        self._crossed: CrossedWaits | None = None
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

    @classmethod
    def of_ranks(cls, job_ranks: Iterable[int], call: str) -> "Rendezvous":
        """For some of the job's ranks, this one among them. The others have no part in it.

        It numbers them in the job's order, so ranks that give them in different orders still meet.
        """
        ranks = sorted(job_ranks)
        store = dist.distributed_c10d._get_default_store()
        if len(ranks) < dist.get_world_size():
            store = _store_of(ranks, store)
        rendezvous = cls(store, ranks.index(dist.get_rank()), ranks, call)
        rendezvous._crossed = CrossedWaits(ranks, call)
        return rendezvous

    def among(self, job_ranks: Sequence[int]) -> "Rendezvous":
        """For some of these ranks, or all in another order, after they have met here."""
        if list(job_ranks) == self.job_ranks:
            return self
        rank = job_ranks.index(self.job_ranks[self.rank])
        return Rendezvous(_store_of(job_ranks, self.store), rank, job_ranks, self._call)

    def again(self, call: str) -> "Rendezvous":
        """The same group, for another call."""
        return Rendezvous(self._group_store, self.rank, self.job_ranks, call)

    def name(self, ranks: Iterable[int]) -> str:
        """As in "rank 1, 3"."""
        return _native.name_ranks([self.job_ranks[rank] for rank in ranks])

    def post(self, topic: str, value: Any) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def is_last_at(self, topic: str) -> bool:
        """Counts this rank. Returns whether all others have been counted before."""
        return self.store.add(f"{topic}/count", 1) == self.size

    def collect(
        self, topic: str, timeout_s: float, give_up: Callable[[list[int]], object] | None = None
    ) -> dict[int, Any]:
        """What each rank has posted, once all have or the time is up.

        Now and then `give_up` gets the missing ranks, and may end the wait.
        """
        missing = list(range(self.size))
        deadline, next_look = time.monotonic() + timeout_s, time.monotonic() + _LOOK_S
        for now in pauses():
            if self.store.check(_keys(topic, missing)):
                missing = []
            elif now >= min(deadline, next_look):
                missing = self._missing(topic, missing)
                if now >= deadline or (give_up and missing and give_up(missing)):
                    break
                next_look = time.monotonic() + _LOOK_S
            if not missing:
                break
        ranks = sorted(set(range(self.size)) - set(missing))
        values = self.store.multi_get(_keys(topic, ranks)) if ranks else []
        return {rank: json.loads(value) for rank, value in zip(ranks, values, strict=True)}

    def _missing(self, topic: str, ranks: list[int]) -> list[int]:
        """Those that have not posted, by bisection."""
        if not ranks or self.store.check(_keys(topic, ranks)):
            return []
        if half := len(ranks) // 2:
            return self._missing(topic, ranks[:half]) + self._missing(topic, ranks[half:])
        return ranks

    def decide(self, topic: str, judge: Callable[[], Any], patience_s: float) -> Any:
        """The same answer for all ranks that ask, which the first of them gets from `judge`.

        If that takes longer than `patience_s`, the others try too.
        """
        key, deadline = f"{topic}/result", time.monotonic() + patience_s
        if self.store.add(f"{topic}/judges", 1) > 1:
            for now in pauses():
                if self.store.check([key]):
                    return self._result(topic)
                if now >= deadline:
                    break
        packed: Any = zlib.compress(json.dumps(judge()).encode())
        return json.loads(zlib.decompress(self.store.compare_set(key, "", packed)))

    def _result(self, topic: str) -> Any:
        return json.loads(zlib.decompress(self.store.get(f"{topic}/result")))

    def exchange(self, topic: str, value: Any, timeout_s: float) -> list[Any]:
        """Every rank's value, in rank order. Equal values of ranks in a row travel as one."""
        runs = self.combine(topic, value, timeout_s, _runs)
        return [json.loads(text) for text, count in runs for _ in range(count)]

    def combine(
        self, topic: str, value: Any, timeout_s: float, combiner: Callable[[list[Any]], Any]
    ) -> Any:
        """What `combiner` makes of every rank's value. It runs on the rank that comes last."""

        def judge() -> dict[str, Any]:
            values = self.collect(topic, 0)
            if missing := [rank for rank in range(self.size) if rank not in values]:
                return {"failure": self.absence(missing, timeout_s).to_json()}
            return {"value": combiner(list(values.values()))}

        deadline = time.monotonic() + timeout_s
        with self.naming_a_lost_store():
            if not self._has_met:
                self._await_attempt(timeout_s)
            self.post(topic, value)
            if not self.is_last_at(topic) and self._await_result(topic, deadline):
                result = self._result(topic)
            else:
                result = self.decide(topic, judge, _JUDGE_S)
            if self._crossed is not None and "value" in result:
                self._crossed.end()
        if "crossed" in result:
            raise ValueError(result["crossed"])
        if "failure" in result:
            raise self.error(result["failure"])
        self._has_met = True
        return result["value"]

    def _await_result(self, topic: str, deadline: float) -> bool:
        """Returns False at the deadline, or if a rank has exited without having posted."""
        everyone = list(range(self.size))
        unanswered = everyone if not self._has_met and self._attempt.is_asked() else []
        next_look = time.monotonic() + _LOOK_S
        for now in pauses():
            if self.store.check([f"{topic}/result"]):
                return True
            if now >= deadline:
                break
            if now >= next_look:
                gone = set(self.departed(everyone))
                if self._missing(topic, [r for r in everyone if self.job_ranks[r] in gone]):
                    break
                self._look_for_crossed_wait(topic)
                unanswered = self._missing(topic, unanswered)
                next_look = time.monotonic() + _LOOK_S
            self._attempt.answer(unanswered)
        return False

    def _look_for_crossed_wait(self, topic: str) -> None:
        """If there is one, that becomes the result for all ranks."""
        if self._crossed is None or self._has_met:
            return
        if text := self._crossed.look(lambda rank: self.store.check(_keys(topic, [rank]))):
            self.decide(topic, lambda: {"crossed": text}, _JUDGE_S)

    def _await_attempt(self, timeout_s: float) -> None:
        deadline, pause = time.monotonic() + timeout_s, 0.001
        while not self._attempt.is_known():
            if time.monotonic() >= deadline or (pause == _LOOK_S and self.departed([0])):
                raise dist.DistBackendError(self.absence([0], timeout_s).describe())
            crossed = self._crossed if pause == _LOOK_S else None
            if crossed and (text := crossed.look(lambda _: self._attempt.is_known(), place=0)):
                raise ValueError(text)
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

    def error(self, stored: str) -> dist.DistBackendError:
        """For a Failure's JSON, which another rank may have written as the one that waited."""
        failure = Failure.from_dict(json.loads(stored))
        if failure.waiter.operation:
            waiter = RankState(self.job_ranks[self.rank], self._call)
            failure = dataclasses.replace(failure, waiter=waiter)
        return dist.DistBackendError(failure.describe())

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
        own = _native.own_host_id(socket.gethostname())
        name, offsets = self.combine("hosts", own, timeout_s, _pack_hosts)
        ids = [f"{rank - machine}|{rank - host}" for rank, (machine, host) in enumerate(offsets)]
        return _native.HostMap(name, tuple(ids), not gloo_only)

    def leave(self) -> None:
        """Before raising on all ranks: rank 0 may host the store, which the others still read."""
        with contextlib.suppress(RuntimeError):
            self.post("left", True)
            if self.job_ranks[self.rank] == 0:
                self.collect("left", timeout_s=2)


def _store_of(job_ranks: Sequence[int], store: dist.Store) -> dist.Store:
    digest = hashlib.sha256(json.dumps(list(job_ranks)).encode()).hexdigest()[:16]
    return dist.PrefixStore(f"ranks {digest}", store)


def _keys(topic: str, ranks: Iterable[int]) -> list[str]:
    return [f"{topic}/{rank}" for rank in ranks]


def _runs(values: list[Any]) -> list[tuple[str, int]]:
    return [(text, len(list(run))) for text, run in itertools.groupby(map(json.dumps, values))]


def _pack_hosts(host_ids: list[str]) -> tuple[str, list[tuple[int, int]]]:
    """A rank's distances from the first ranks of its machine and host repeat, and so compress."""
    found = _native.HostMap(uuid.uuid4().hex, tuple(host_ids), True)
    firsts = enumerate(zip(found.machines, found.hosts, strict=True))
    return found.name, [(rank - machine, rank - host) for rank, (machine, host) in firsts]
