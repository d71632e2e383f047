"""The life of one process group: its connection, its failure, its threads and its end."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable

import torch.distributed as dist

from shardline import _native
from shardline._backend.host import Host
from shardline._job import trace
from shardline._job.connection import JobConnection
from shardline._job.health.failure import Failure, Kind, RankState, error_on
from shardline._job.health.mesh_groups import WatchedGroup
from shardline._job.rendezvous import Rendezvous

# Small enough that data is still in the cache when the next rank takes it.
_SLOT_BYTES = 256 * 1024
_PART_BYTES = 64 * 1024


class GroupLifetime:
    def __init__(self, rendezvous: Rendezvous, name: str, timeout_s: float) -> None:
        """Collective."""
        host_map = rendezvous.map_hosts(timeout_s)
        members = max(collections.Counter(host_map.hosts).values())
        self.connection = JobConnection(
            rendezvous,
            host_map,
            ("collectives", "messages"),
            timeout_s,
            slot_bytes=max(_SLOT_BYTES, members * _PART_BYTES),
        )
        self.host = Host(self.connection.native, rendezvous.rank, rendezvous.size)
        self.mailbox = _native.Mailbox(self.connection.native)
        self.job_rank = rendezvous.job_ranks[rendezvous.rank]
        # Why the group takes no more work.
        self.refusal = ""
        # The threads that are in a native wait.
        self.waiters: set[int] = set()
        self._name = name
        self._watched = WatchedGroup(
            host_map.name, frozenset(rendezvous.job_ranks), self.connection.native
        )
        self._lock = threading.RLock()
        self._threads: set[threading.Thread] = set()

    def check(self) -> None:
        if self.refusal:
            raise dist.DistBackendError(self.refusal)

    def fail(self, cause: Failure | Exception) -> dist.DistBackendError:
        """Fails the group on all ranks, and returns the error for its first failure.

        An exception counts as this rank's own error. One that comes from a failure of the
        connection is never the first, so it is dropped.
        """
        if isinstance(cause, Exception):
            return self.fail_here(f"{type(cause).__name__}: {cause}")
        with self._lock:
            if not self.refusal:
                message = self.connection.native.fail(cause.to_text_proto())
                message = self._watched.share_failure(message)
                note = trace.write_if_asked(self.connection, f"group-{self._name}")
                self.refusal = f"{message}\n{note}" if note else message
        return dist.DistBackendError(self.refusal)

    def fail_here(self, error: str) -> dist.DistBackendError:
        """As `fail`, for something that has gone wrong on this rank."""
        return self.fail(error_on(self.job_rank, error))

    def interrupt(self) -> None:
        """Fails the group, because this rank has left an operation on Ctrl-C."""
        self.fail(Failure(Kind.INTERRUPT, [RankState(self.job_rank)]))

    def spawn(self, task: Callable[[], None]) -> None:
        def run() -> None:
            try:
                task()
            finally:
                self._threads.discard(thread)

        thread = threading.Thread(target=run, name="shardline", daemon=True)
        self._threads.add(thread)
        thread.start()

    def close(self) -> None:
        """Ends all threads, which must not be inside torch when the interpreter shuts down."""
        self._watched.close()
        self.mailbox.close()
        self.connection.close()
        deadline = time.monotonic() + 5  # A future's callback may do anything.
        while self.waiters - {threading.get_ident()} and time.monotonic() < deadline:
            time.sleep(0.01)
        for thread in self._threads - {threading.current_thread()}:
            with contextlib.suppress(RuntimeError):  # It has not started yet.
                thread.join(max(deadline - time.monotonic(), 0))


def exits_on_exception() -> bool:
    return hasattr(sys, "last_value") and not threading.main_thread().is_alive()
