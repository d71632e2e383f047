"""Makes all hosts report the same cause of a failure, and the true one.

A rank sees only those that it waits for, which may be waiting themselves. So:

1. A rank that has waited for a tick posts a Report in the job's store, at every tick.
2. The first rank whose deadline passes reads the reports twice, a second apart, to see who is
   absent. The others wait for it, because the store could not serve all the reports to all.
3. A rank that has a failure offers it to the store, which keeps the first. That is the result, and
   the rank reports it in place of its own.
4. Only then does it close its connections, so a rank that sees them close finds the result.
5. Ranks that are still waiting look for a result at every tick.
"""

import contextlib
import dataclasses
import json
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from shardline._job.health.failure import Failure, Kind, RankState
from shardline._job.health.reports import TICK_S, name_the_absent
from shardline._job.rendezvous import Rendezvous

T = TypeVar("T")

_STORE_TIMEOUT_S = 3.0
_TRACE_S = 4 * TICK_S
_RESULT = "failure"  # Its key in the store.
_DEAD = "dead"


class SilentStoreError(RuntimeError):
    pass


class FailureVote:
    """Thread-safe. All but `decide` raise SilentStoreError if the store is lost or slow."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        # Called when this rank has voted.
        self.after_vote: Callable[[], None] = lambda: None
        self._rendezvous = rendezvous
        self._lost = False
        self._stuck: threading.Thread | None = None

    def post(self, topic: str, value: Any) -> None:
        self._ask(lambda: self._rendezvous.post(topic, value))

    def collect(self, topic: str, timeout_s: float = 0) -> dict[int, Any]:
        return self._ask(lambda: self._rendezvous.collect(topic, timeout_s), timeout_s)

    def result(self) -> Failure | None:
        """The group's failure, if a rank has offered one."""
        store = self._rendezvous.store
        stored = self._ask(lambda: store.get(_RESULT) if store.check([_RESULT]) else b"")
        return Failure.from_dict(json.loads(stored)) if stored else None

    def note_deaths(self, job_ranks: list[int]) -> None:
        """These are no failure yet, but they are the cause if another rank's exit becomes one."""
        self._ask(lambda: self._rendezvous.store.compare_set(_DEAD, "", json.dumps(job_ranks)))

    def decide(self, own: Failure) -> Failure:
        """Offers this rank's failure, and returns the group's. It takes a few seconds at most."""
        try:
            if own.kind in (Kind.TIMEOUT, Kind.MESSAGE_TIMEOUT):
                own = self.result() or self._trace_timeout(own)
            store = self._rendezvous.store
            if own.kind is Kind.EXIT and self._ask(lambda: store.check([_DEAD])):
                dead = json.loads(self._ask(lambda: store.get(_DEAD)))
                own = dataclasses.replace(own, ranks=[RankState(rank) for rank in dead])
            stored = self._ask(lambda: store.compare_set(_RESULT, "", own.to_json()))
        except SilentStoreError:
            return dataclasses.replace(own, store_lost=True)
        with contextlib.suppress(SilentStoreError):
            self.after_vote()
        return Failure.from_dict(json.loads(stored))

    def _trace_timeout(self, timeout: Failure) -> Failure:
        store = self._rendezvous.store
        is_first = self._ask(lambda: store.add("tracers", 1)) == 1
        if not is_first and (result := self._await_result(_TRACE_S + _STORE_TIMEOUT_S)):
            return result
        earlier = self.collect("report")
        if result := self._await_result(_TRACE_S):
            return result
        own, job_ranks = self._rendezvous.rank, self._rendezvous.job_ranks
        return name_the_absent(timeout, earlier, self.collect("report"), own, job_ranks)

    def _await_result(self, seconds: float) -> Failure | None:
        for _ in range(round(seconds / TICK_S)):
            time.sleep(TICK_S)
            if result := self.result():
                return result
        return None

    def _ask(self, question: Callable[[], T], extra_s: float = 0) -> T:
        """On a thread, because a store whose host is stopped never answers."""
        if self._lost or (self._stuck and self._stuck.is_alive()):
            raise SilentStoreError
        answers: list[T] = []

        def run() -> None:
            try:
                answers.append(question())
            except RuntimeError:
                self._lost = True  # torch logs every attempt at length.

        thread = threading.Thread(target=run, name="shardline store", daemon=True)
        with contextlib.suppress(RuntimeError):  # Python starts no thread while it shuts down.
            thread.start()
            thread.join(_STORE_TIMEOUT_S + extra_s)
        if not answers:
            self._stuck = thread
            raise SilentStoreError
        return answers[0]
