"""The health service of one connection."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shardline import _native
from shardline._job.health.failure_vote import FailureVote, SilentStoreError
from shardline._job.health.journal import JournalEntry
from shardline._job.health.location import Location, locate
from shardline._job.health.mesh_groups import MeshGroups
from shardline._job.health.reports import TICK_S, DeadlockFinder, Lanes, Report
from shardline._job.rendezvous import Rendezvous


class HealthService:
    """Reports this rank's stalls, finds deadlocks, and agrees with other hosts on a failure.

    Its thread leaves the store alone while operations come and go.
    """

    def __init__(self, rendezvous: Rendezvous, remote: bool) -> None:
        """`remote` says that some ranks are on other hosts. `start` must follow."""
        # Called at each tick, on the service's thread.
        self.on_tick: Callable[[], None] = lambda: None
        # An engine's `call_of`. Only an engine is searched for deadlocks: a process group may be
        # waiting for another thread of the program.
        self.engine_call: Callable[[int], int] | None = None
        self._rendezvous = rendezvous
        self._remote = remote
        self._vote = FailureVote(rendezvous)
        # Network::Explain, for the network, which is made before the connection.
        self.explain = self._vote.decide
        self._finder = DeadlockFinder(rendezvous.job_ranks)
        self._mesh: MeshGroups | None = None
        self._has_told_deaths = False
        self._counts: list[int] = []
        self._idle_s = 0.0
        self._dumps = 0
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, connection: _native.Connection) -> None:
        """Watches `connection` until `close`."""
        self._connection = connection
        self._vote.after_vote = lambda: self._vote.post("failed", connection.entries())
        if self._rendezvous.size > 1:
            self._thread = threading.Thread(target=self._run, name="shardline health", daemon=True)
            self._thread.start()

    def watch_mesh(self, model_spans_all: bool) -> None:
        """For an engine whose ranks also meet in smaller groups. The argument is MeshGroups'."""
        self._mesh = MeshGroups(self._connection, self._rendezvous.job_ranks, model_spans_all)

    def close(self) -> None:
        """Ends the service's thread, and closes the connection."""
        self._stop.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        if self._mesh is not None:
            with contextlib.suppress(SilentStoreError):
                self._tell_of_deaths()
            self._mesh.close()
        self._connection.close()
        own = self._rendezvous.job_ranks[self._rendezvous.rank]
        if self._remote and self._connection.failed() and own == 0:
            # This process may host the store, in which the others look for the cause.
            with contextlib.suppress(SilentStoreError):
                self._vote.collect("failed", timeout_s=1)
        # These lead back here through C++, where the garbage collector cannot follow.
        self._vote.after_vote, self.engine_call = lambda: None, None

    def latest(self) -> list[JournalEntry]:
        """This rank's last operation on each lane, or the last one that has not ended."""
        return [JournalEntry(*row) for row in self._connection.latest()]

    def journals(self) -> list[JournalEntry]:
        """Those of this host, and of the other hosts' ranks that ask too or have failed."""
        rows = self._connection.entries()
        if self._remote and not self._stop.is_set():
            self._dumps += 1
            topic = "failed" if self._connection.failed() else f"journal/{self._dumps}"
            with contextlib.suppress(SilentStoreError):
                self._vote.post(topic, rows)
                rows += itertools.chain(*self._vote.collect(topic, timeout_s=2).values())
        entries = sorted((JournalEntry(*row) for row in rows), key=lambda entry: entry.end_ns)
        return sorted({(e.rank, e.lane, e.number): e for e in entries}.values())

    def _run(self) -> None:
        for tick in itertools.count():
            if self._stop.wait(TICK_S):
                return
            self.on_tick()
            with contextlib.suppress(SilentStoreError):
                self._tick(tick)

    def _tick(self, tick: int) -> None:
        entries = self.latest()
        counts = [entry.number for entry in entries]
        still, self._counts = counts == self._counts, counts
        self._idle_s = self._idle_s + TICK_S if still else 0.0
        mesh = self._mesh
        location = locate() if still or mesh else Location()
        self._connection.set_location(location.line)

        lanes = self._lanes(entries)
        report = Report(tick=tick, lanes=lanes, location=location.line, blocked="")
        waiting = any(not e.end_ns and time.time_ns() - e.begin_ns > TICK_S * 1e9 for e in entries)
        if (engine_call := self.engine_call) and still and not self._connection.failed():
            call = engine_call(threading.main_thread().ident or 0)
            report["blocked"] = f"call {call}" if call else location.collective
        if report["blocked"]:
            lanes["default group"] = (_default_count(), location.collective)
        if mesh is not None:
            waiting |= self._add_other_waits(mesh, location, report, still)
            mesh.pass_on_failure()
            self._tell_of_deaths()

        # A rank that is busy elsewhere says where, in time for another rank's deadline.
        idle = self._idle_s >= self._connection.timeout() / 2
        if idle:
            self._idle_s = 0.0
        if report["blocked"] or (self._remote and (waiting or idle)):
            self._vote.post("report", report)
        failure = self._vote.result() if self._remote and waiting else None
        if report["blocked"] and self._rendezvous.rank == 0:
            failure = failure or self._finder.look(self._vote.collect("report"))
        if failure:
            self._connection.fail(failure.to_text_proto())

    def _lanes(self, entries: list[JournalEntry]) -> Lanes:
        """Subgroups take turns on a lane, and each has its own count of operations."""
        calls = {e.lane: "" if e.end_ns else e.description for e in entries}
        lanes = {
            f"{team} {lane}": (count, calls.get(lane, "") if goes_on else "")
            for team, lane, count, goes_on in self._connection.progress()
        }
        # Messages, and what a GPU waits for, are in the journal alone.
        listed = {call for _, call in lanes.values()}
        return lanes | {str(lane): (0, call) for lane, call in calls.items() if call not in listed}

    def _add_other_waits(
        self, mesh: MeshGroups, location: Location, report: Report, still: bool
    ) -> bool:
        """Adds the waits in process groups to `report`, and returns whether there is one."""
        lanes = mesh.lanes()
        waits = any(call for _, call in lanes.values())
        if waits and still and not self._connection.failed():
            report["blocked"] = report["blocked"] or location.wait
        elif location.wait and not report["blocked"]:  # In Gloo or NCCL.
            lanes["torch"], waits = (0, location.wait), True
        report["lanes"] |= lanes
        if waits:
            self._connection.note_waiting()
        return waits

    def _tell_of_deaths(self) -> None:
        if self._remote and not self._has_told_deaths and (dead := self._connection.dead()):
            self._has_told_deaths = True
            self._vote.note_deaths(dead)


def _default_count() -> int:
    """How many operations this rank has begun on the default group's CPU backend."""
    group: Any = dist.group.WORLD
    with contextlib.suppress(RuntimeError):
        if group is not None:
            return int(group._get_backend(torch.device("cpu"))._get_sequence_number_for_group())
    return 0
