"""Connects the ranks of a rendezvous: by shared memory within a host, and by Gloo between hosts."""

import bisect
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shardline import _native
from shardline._job.gloo import connect_over_gloo
from shardline._job.health.failure import Failure
from shardline._job.health.journal import LANES as LANES
from shardline._job.health.service import HealthService
from shardline._job.rendezvous import Rendezvous
from shardline._util import interrupts
from shardline._util.bridge import text_proto

# The wait that Ctrl-C leaves to finish, as in torch_ext/interruptible.h.
_GRACE_NS = 10**9


class JobConnection:
    """The native connection, with the network and the health service that serve it."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        host_map: _native.HostMap,
        lanes: Sequence[str],
        timeout_s: float,
        *,
        slot_bytes: int = 0,
    ) -> None:
        """Collective."""
        hosts = host_map.hosts
        self.rendezvous = rendezvous
        self.pid = os.getpid()
        self.remote = any(hosts)
        self.health = HealthService(rendezvous, self.remote)
        self._closed = False
        options = {
            "name": host_map.segment_name(rendezvous.rank),
            "rank": rendezvous.rank,
            "size": rendezvous.size,
            "timeout_s": timeout_s,
            "slot_bytes": slot_bytes,
            "hosts": hosts,
            "job_ranks": rendezvous.job_ranks,
        }
        self._elsewhere = {
            rank for rank, host in enumerate(hosts) if host != hosts[rendezvous.rank]
        }
        self._links = None
        if self.remote:
            self._links = connect_over_gloo(rendezvous, map(LANES.index, lanes), timeout_s)
        explain = functools.partial(_explain, self.health.explain)
        self.native = _native.Connection(text_proto(options), self._links, explain)
        self.health.start(self.native)
        interrupts.waiters.add(self)

    def departed(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` that have exited or closed the group. A failure hides other hosts'.

        Of other hosts' ranks it knows those that it is connected to. From now on these include the
        next of `ranks` on either side, so that ranks that all ask notice every exit between them.
        """
        here = self.native.departed()
        links = None if self.native.failed() or self._closed else self._links
        ranks, own = list(ranks), self.rendezvous.rank
        if links and (others := sorted(self._elsewhere.intersection(ranks))):
            after = bisect.bisect(others, own)
            for neighbour in (others[after - 1], others[after % len(others)]):
                links.watch(neighbour)
        return [
            rank
            for rank in ranks
            if self.rendezvous.job_ranks[rank] in here
            or (links and rank in self._elsewhere and links.is_cut_off(rank))
        ]

    def has_failed_call(self) -> bool:
        """Whether an operation of this rank has failed, which may have ended only its channel."""
        return os.getpid() == self.pid and any(entry.failed for entry in self.health.latest())

    def is_held_up(self) -> bool:
        """Whether an operation of this rank has been waiting for others for long."""
        if self._closed or os.getpid() != self.pid or self.rendezvous.size == 1:
            return False
        begun = [entry.begin_ns for entry in self.health.latest() if not entry.end_ns]
        return bool(begun) and time.time_ns() - min(begun) > _GRACE_NS

    def has_main_thread(self) -> bool:
        """Whether the main thread is in a call of the engine on this connection."""
        call_of = self.health.engine_call
        return call_of is not None and call_of(threading.main_thread().ident or 0) != 0

    def close(self) -> None:
        """Does nothing the second time, or in a forked child."""
        if not self._closed and os.getpid() == self.pid:
            self._closed = True
            self.health.close()

    def release(self) -> None:
        """Closes it, and frees Gloo's threads and all descriptors. Nothing may use it again."""
        self.close()
        self._links = None
        self.native.release()


def _explain(decide: Callable[[Failure], Failure], failure: dict[str, Any]) -> str:
    """Network::Explain, in the forms that the extension uses for messages."""
    return decide(Failure.from_dict(failure)).to_text_proto()
