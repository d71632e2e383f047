"""Connects the ranks of a rendezvous: by shared memory within a host, and by Gloo between hosts."""

import contextlib
import os
import secrets
import socket
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from shardline import _native
from shardline._job import gloo
from shardline._job.health.failure_vote import FailureVote, SilentStoreError
from shardline._job.health.stall_reporter import StallReporter
from shardline._job.rendezvous import Rendezvous
from shardline._util.bridge import text_proto

# In the order of comm/lane.h.
LANES = ("gathers", "reductions", "collectives", "messages", "checkpoints")

Row = tuple[int, int, int, str, int, int, bool]  # A row of the journal, with its text decoded.


class RankIdentity(NamedTuple):
    host: str
    # What else two processes need in common to share memory.
    sandbox: str
    secret: str
    gpu: str

    @property
    def memory(self) -> tuple[str, str]:
        """The same for ranks that can share memory."""
        return self.host, self.sandbox


def exchange_identities(
    rendezvous: Rendezvous, timeout_s: float, gpu: str = ""
) -> list[RankIdentity]:
    """Collective."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        spaces = [os.readlink(f"/proc/self/ns/{name}") for name in ("net", "pid")]
    except OSError:
        boot, spaces = "", []
    host, sandbox = f"{socket.gethostname()} {boot}", f"{os.geteuid()} {spaces}"
    own = RankIdentity(host, sandbox, secrets.token_hex(16), gpu)
    return [RankIdentity(*identity) for identity in rendezvous.exchange("places", own, timeout_s)]


class JobConnection:
    """The native connection, with the network and the stall reporter that serve it."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        identities: list[RankIdentity],
        lanes: Sequence[str],
        timeout_s: float,
        *,
        gloo_only: bool = False,
        slot_bytes: int = 0,
    ) -> None:
        """Collective."""
        firsts: dict[tuple[str, str], int] = {}
        hosts = [
            rank if gloo_only else firsts.setdefault(identity.memory, rank)
            for rank, identity in enumerate(identities)
        ]
        self.rendezvous = rendezvous
        self.pid = os.getpid()
        self.remote = any(hosts)
        self._failure_vote = FailureVote(rendezvous)
        self._dumps = 0
        self._closed = False
        options = {
            "name": identities[hosts[rendezvous.rank]].secret,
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
        network = None
        if self.remote:
            network = gloo.Network(
                rendezvous, self._failure_vote, map(LANES.index, lanes), timeout_s
            )
        self._network = network
        self.native = _native.Connection(text_proto(options), network)
        self._failure_vote.after_failure = lambda: self._failure_vote.post(
            "failed", self._own_rows()
        )
        self.stall_reporter = (
            StallReporter(self.native, self._failure_vote, self.remote)
            if rendezvous.size > 1
            else None
        )

    def departed(self, ranks: Iterable[int]) -> list[int]:
        """Those of `ranks` that have exited or closed the group. A failure hides other hosts'."""
        here = self.native.departed()
        network = None if self.native.failed() or self._closed else self._network
        return [
            rank
            for rank in ranks
            if self.rendezvous.job_ranks[rank] in here
            or (network and rank in self._elsewhere and network.has_hung_up(rank))
        ]

    def has_failed_call(self) -> bool:
        return os.getpid() == self.pid and any(row[6] for row in self.native.latest())

    def rows(self) -> list[Row]:
        """The journals of this host, and of the other hosts' ranks that ask too or have failed."""
        rows = self._own_rows()
        if self.remote and not self._closed:
            self._dumps += 1
            topic = "failed" if self.native.failed() else f"journal/{self._dumps}"
            with contextlib.suppress(SilentStoreError):
                self._failure_vote.post(topic, rows)
                posted = self._failure_vote.collect(topic, timeout_s=2).values()
                rows += [tuple(row) for theirs in posted for row in theirs]
        latest = {row[:3]: row for row in sorted(rows, key=lambda row: row[5])}
        return sorted(latest.values())

    def close(self) -> None:
        if self._closed or os.getpid() != self.pid:
            return
        self._closed = True
        if self.stall_reporter:
            self.stall_reporter.stop()
        self.native.close()
        if (
            self.remote
            and self.native.failed()
            and self.rendezvous.job_ranks[self.rendezvous.rank] == 0
        ):
            # This process may host the store, in which the others look for the cause.
            with contextlib.suppress(SilentStoreError):
                self._failure_vote.collect("failed", timeout_s=1)
        self._failure_vote.after_failure = lambda: None  # Python cannot see that cycle.

    def _own_rows(self) -> list[Row]:
        return [(*row[:3], row[3].decode(), *row[4:]) for row in self.native.entries()]
