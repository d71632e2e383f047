"""Connects the ranks of a meeting: by shared memory within a host, and by Gloo between hosts."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from shardline import _native
from shardline._bridge import text_proto
from shardline._comm import gloo
from shardline._comm.meeting import Meeting
from shardline._comm.monitor import Monitor
from shardline._comm.roll_call import RollCall, SilentStoreError

# In the order of comm/lane.h.
LANES = ("gathers", "reductions", "collectives", "messages", "checkpoints")

Row = tuple[int, int, int, str, int, int, bool]  # A row of the journal, with its text decoded.


class Place(NamedTuple):
    host: str
    # What else two processes need in common to share memory.
    sandbox: str
    secret: str
    gpu: str

    @property
    def memory(self) -> tuple[str, str]:
        """The same for ranks that can share memory."""
        return self.host, self.sandbox


def exchange_places(meeting: Meeting, timeout_s: float, gpu: str = "") -> list[Place]:
    """Collective."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "pid")]
    except OSError:
        boot, spaces = "", []
    host, sandbox = f"{socket.gethostname()} {boot}", f"{os.geteuid()} {spaces}"
    own = Place(host, sandbox, secrets.token_hex(16), gpu)
    return [Place(*place) for place in meeting.exchange("places", own, timeout_s)]


class Link:
    """The native connection, with the network and the monitor that serve it."""

    def __init__(
        self,
        meeting: Meeting,
        places: list[Place],
        lanes: Sequence[str],
        timeout_s: float,
        *,
        gloo_only: bool = False,
        slot_bytes: int = 0,
    ) -> None:
        """Collective."""
        firsts: dict[tuple[str, str], int] = {}
        hosts = [
            rank if gloo_only else firsts.setdefault(place.memory, rank)
            for rank, place in enumerate(places)
        ]
        self.meeting = meeting
        self.pid = os.getpid()
        self.remote = any(hosts)
        self._roll_call = RollCall(meeting)
        self._dumps = 0
        self._closed = False
        options = {
            "name": places[hosts[meeting.rank]].secret,
            "rank": meeting.rank,
            "size": meeting.size,
            "timeout_s": timeout_s,
            "slot_bytes": slot_bytes,
            "hosts": hosts,
            "job_ranks": meeting.job_ranks,
        }
        self._elsewhere = {rank for rank, host in enumerate(hosts) if host != hosts[meeting.rank]}
        network = None
        if self.remote:
            network = gloo.Network(meeting, self._roll_call, map(LANES.index, lanes), timeout_s)
        self._network = network
        self.connection = _native.Connection(text_proto(options), network)
        self._roll_call.after_failure = lambda: self._roll_call.post("failed", self._own_rows())
        self.monitor = (
            Monitor(self.connection, self._roll_call, self.remote) if meeting.size > 1 else None
        )

    def departed(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` that have exited or closed the group. A failure hides other hosts'."""
        here = self.connection.departed()
        network = None if self.connection.failed() or self._closed else self._network
        return [
            rank
            for rank in ranks
            if self.meeting.job_ranks[rank] in here
            or (network and rank in self._elsewhere and network.has_hung_up(rank))
        ]

    def has_failed_call(self) -> bool:
        return os.getpid() == self.pid and any(row[6] for row in self.connection.latest())

    def rows(self) -> list[Row]:
        """The journals of this host, and of the other hosts' ranks that ask too or have failed."""
        rows = self._own_rows()
        if self.remote and not self._closed:
            self._dumps += 1
            topic = "failed" if self.connection.failed() else f"journal/{self._dumps}"
            with contextlib.suppress(SilentStoreError):
                self._roll_call.post(topic, rows)
                posted = self._roll_call.collect(topic, timeout_s=2).values()
                rows += [tuple(row) for theirs in posted for row in theirs]
        latest = {row[:3]: row for row in sorted(rows, key=lambda row: row[5])}
        return sorted(latest.values())

    def close(self) -> None:
        if self._closed or os.getpid() != self.pid:
            return
        self._closed = True
        if self.monitor:
            self.monitor.stop()
        self.connection.close()
        if (
            self.remote
            and self.connection.failed()
            and self.meeting.job_ranks[self.meeting.rank] == 0
        ):
            # This process may host the store, in which the others look for the cause.
            with contextlib.suppress(SilentStoreError):
                self._roll_call.collect("failed", timeout_s=1)
        self._roll_call.after_failure = lambda: None  # Python cannot see that cycle.

    def _own_rows(self) -> list[Row]:
        return [(*row[:3], row[3].decode(), *row[4:]) for row in self.connection.entries()]
