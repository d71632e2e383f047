"""A thread that tells the other ranks what this one is doing whenever it makes no progress.

It leaves the store alone while operations come and go.
"""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shardline import _native
from shardline._job.health import whereabouts
from shardline._job.health.deadlock import DeadlockFinder
from shardline._job.health.failure_vote import TICK_S, FailureVote, Report, SilentStoreError


class StallReporter:
    def __init__(
        self, connection: _native.Connection, failure_vote: FailureVote, remote: bool
    ) -> None:
        """`remote` says that some ranks are on other hosts."""
        # Called at each tick.
        self.chore: Callable[[], None] = lambda: None
        # An engine's `call_of`. Only an engine is searched for deadlocks: a process group may be
        # waiting for another thread of the program.
        self.engine_call: Callable[[int], int] | None = None
        self._connection = connection
        self._failure_vote = failure_vote
        self._remote = remote
        self._finder = DeadlockFinder(failure_vote.rendezvous)
        self._counts: list[int] = []
        self._idle_s = 0.0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shardline monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self) -> None:
        for tick in itertools.count():
            if self._stop.wait(TICK_S):
                return
            self.chore()
            with contextlib.suppress(SilentStoreError):
                self._tick(tick)

    def _tick(self, tick: int) -> None:
        rows = self._connection.latest()
        counts = [number for _, _, number, *_ in rows]
        still, self._counts = counts == self._counts, counts
        self._idle_s = self._idle_s + TICK_S if still else 0.0
        place = whereabouts.locate() if still else whereabouts.Whereabouts()
        self._connection.set_whereabouts(place.line)

        report = Report(tick=tick, lanes={}, whereabouts=place.line, blocked="")
        waiting = False
        for _, lane, number, description, begin_ns, end_ns, _ in rows:
            report["lanes"][str(lane)] = (number, "" if end_ns else description.decode())
            waiting |= not end_ns and time.time_ns() - begin_ns > TICK_S * 1e9
        if self.engine_call and still and not self._connection.failed():
            self._add_block(report, self.engine_call, place)

        idle = self._idle_s >= self._connection.timeout() / 2
        if idle:
            self._idle_s = 0.0
        if report["blocked"] or (self._remote and (waiting or idle)):
            self._failure_vote.post("report", report)
        verdict = self._failure_vote.verdict() if self._remote and waiting else ""
        if report["blocked"] and self._failure_vote.rendezvous.rank == 0:
            verdict = verdict or self._finder.look(self._failure_vote.collect("report"))
        if verdict:
            self._connection.fail(verdict)

    def _add_block(
        self, report: Report, engine_call: Callable[[int], int], place: whereabouts.Whereabouts
    ) -> None:
        if call := engine_call(threading.main_thread().ident or 0):
            report["blocked"] = f"call {call}"
        else:
            report["blocked"] = place.collective
        if report["blocked"]:
            report["lanes"]["default group"] = (_default_count(), place.collective)


def _default_count() -> int:
    """How many operations this rank has begun on the default group's CPU backend."""
    group: Any = dist.group.WORLD
    with contextlib.suppress(RuntimeError):
        if group is not None:
            return int(group._get_backend(torch.device("cpu"))._get_sequence_number_for_group())
    return 0
