"""Decides which hosts run a job's ranks, as a rendezvous handler for torchrun's agent.

torch's own handler waits for a dead host even when its replacement is there, compares the hosts'
clocks, keeps the first round's rank 0 as the ranks' store, and ends the job when its store is lost.

A job runs in rounds, one for each start of its ranks. Each key below is written once, by whichever
host gets there first, so any host may die at any moment.

1. A host appends itself to the round's `joined`, with the port of a new store for the ranks.
2. Once enough live hosts have joined, one of them writes `members`. Hosts of the round before come
   first, and are waited for while they are alive, because their memory holds the snapshots.
   Hosts that are left over wait as spares.
3. Each member watches the heartbeat of the next one that has not finished. A spare watches all.
4. A host writes `end` when its ranks have failed, when one that it watches is silent, or when it is
   a spare with which the job could grow. All then stop their ranks, and join the next round.
5. The last member whose ranks finish, or the first that has no restarts left, writes an `end` after
   which no round follows.

If the store's host refuses connections, running ranks go on. If it is silent, they stop. When an
empty store takes the place of a lost one, all join its round 0.
"""

import contextlib
import dataclasses
import enum
import json
import time
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch.distributed.elastic import rendezvous

from shardline._cli.launch import store
from shardline._cli.launch.settings import Settings
from shardline._job.interface import own_address
from shardline._job.launcher import is_this_host
from shardline._util.logging import logger

_POLL_S = 0.05
_REMINDER_S = 15


class End(enum.Enum):
    RESTART = "restart"
    LOST_HOST = "lost host"  # The ranks may never finish another collective.
    FAILED = "failed"
    FINISHED = "finished"


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    address: str
    port: int  # Of the store that it offers to the ranks.
    ranks: int
    node_rank: int | None
    counts: list[int]  # The numbers of hosts that its command allows.
    command: str  # As in Job.


@dataclasses.dataclass(frozen=True)
class Job:
    """What this host's command says."""

    host: str  # Of the endpoint.
    port: int
    name: str
    counts: list[int]
    ranks: int
    node_rank: int | None
    local_address: str | None
    settings: Settings
    command: str  # What tells jobs apart that have been given no name. Otherwise it is empty.


class Rounds(rendezvous.RendezvousHandler):
    """One thread makes all calls."""

    def __init__(self, job: Job) -> None:
        self.members: list[Host] = []  # Of the last round that this host has seen.
        self.end: End | None = None  # Of the round whose ranks it runs.
        self._job = job
        self._settings = job.settings
        self._server = _serve_if_here(job)
        if self._server is not None:
            logger.info("this command serves the rendezvous, on port %d", job.port)
        self._link = store.Connection(job.host, job.port, job.name, job.settings)
        self._identity = ""
        self._round = 0
        self._joined_round = -1
        self._joined_before: list[Host] = []  # With the spares, for whom a round may have ended.
        self._ranks_store: dist.TCPStore | None = None
        self._is_running = self._is_done = self._is_cut_off = False
        self._deadline = self._reached = 0.0
        self._why = ""  # Of `end`.
        self._last_arrival = (0, 0.0)  # How many hosts had joined, and since when.

    def get_backend(self) -> str:
        return "shardline"

    def get_run_id(self) -> str:
        return self._job.name

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        if self.end is End.FAILED:  # The store may have gone with the host that has said so.
            raise RuntimeError(f"the job has failed: {self._why}")
        self._extend_deadline()
        why, told_at = "", time.monotonic()
        while time.monotonic() < self._deadline:
            why = f"the rendezvous at {self._link.endpoint} does not answer"
            with self._reaching_store():
                self._stop(End.RESTART, "the ranks of {} failed")
                if not (why := self._try_to_join()):
                    self._is_running, self._is_done, self.end = True, False, None
                    first = self.members[0]
                    where = rendezvous.RendezvousStoreInfo(first.address, first.port)
                    place, size = self._place(), len(self.members)
                    logger.info("this is host %d of %d", place, size)
                    return rendezvous.RendezvousInfo(dist.HashStore(), place, size, where)
            if time.monotonic() > told_at + _REMINDER_S and not self._is_spare():
                told_at = time.monotonic()
                logger.info("job %r cannot start yet: %s", self._job.name, why)
            time.sleep(_POLL_S)
        raise RuntimeError(
            f"job {self._job.name!r} could not start within {self._settings.join_timeout:g} s "
            f"(join_timeout in --rdzv_conf): {why}"
        )

    def num_nodes_waiting(self) -> int:
        """1 if the round has ended, upon which the agent restarts its ranks."""
        self._watch()
        return int(self.end not in (None, End.FINISHED))

    def have_all_finished(self) -> bool:
        """For a host whose own ranks have. Until all have, it may be needed for another round."""
        if not self._is_done:
            self._is_done = True
            self._extend_deadline()
        self._watch()
        return self.end is End.FINISHED or time.monotonic() > self._deadline

    def is_closed(self) -> bool:
        return self.end in (End.FAILED, End.FINISHED)

    def set_closed(self) -> None:
        """Ends the job on all hosts."""
        with self._reaching_store():
            why = f"the ranks of {self._address()} failed, with no restart left"
            while self._end_round(End.FAILED, why)[0] not in (End.FAILED, End.FINISHED):
                self._round += 1
            self._is_running, self.end = False, End.FAILED

    def shutdown(self) -> bool:
        """This host leaves. The others go on, if the job has not ended."""
        with contextlib.suppress(store.StoreLostError):
            if not self._is_done:
                self._stop(End.RESTART, "{} has left")
        self._link.close()
        if self._server is not None and self.is_closed():
            self._let_others_read_the_end()
        self._server = self._ranks_store = None
        return True

    def _try_to_join(self) -> str:
        """Says what this host still waits for. Nothing, once it is a member."""
        while end := self._link.read(self._key("end")):
            self._pass(*_read_end(end))
        members = _read_hosts(self._link.read(self._key("members")))
        if self._joined_round != self._round:
            self._joined_round, self._last_arrival = self._round, (0, 0.0)
            self._ranks_store = None
            self._ranks_store = store.serve(0)
            job = self._job
            port = self._ranks_store.port
            facts = job.ranks, job.node_rank, job.counts, job.command
            own = Host(self._link.name, self._address(), port, *facts)
            self._link.call("append", self._key("joined"), _write_hosts([own]))
        if not members:
            live = self._live_hosts()
            if not (chosen := self._choose(live)):
                addresses = ", ".join(host.address for host in live)
                return f"it needs {self._job.counts[0]} hosts, and has only {addresses}"
            members = _read_hosts(self._link.settle(self._key("members"), _write_hosts(chosen)))
        self.members = members
        if self._place() >= 0:
            return ""
        self._stand_by()
        return "its hosts do not answer"

    def _pass(self, end: End, why: str) -> None:
        """Goes on to the next round. A job that failed before this host came may start again."""
        took_part = self._joined_round >= 0
        if end is End.FINISHED and not took_part:
            raise RuntimeError(
                f"job {self._job.name!r} at {self._link.endpoint} has finished. Give a new job "
                "another --rdzv_id"
            )
        if end is End.FINISHED:
            self.end = end
            raise rendezvous.RendezvousGracefulExitError(why)
        if end is End.FAILED and took_part:
            self.end = end
            raise RuntimeError(f"the job has failed: {why}")
        if took_part:
            logger.warning("starting all ranks again, because %s", why)
        self.members = _read_hosts(self._link.read(self._key("members"))) or self.members
        self._joined_before = _read_hosts(self._link.read(self._key("joined")))
        self._round += 1

    def _live_hosts(self) -> list[Host]:
        """Those that have joined this round, in that order."""
        joined = list(
            {h.name: h for h in _read_hosts(self._link.read(self._key("joined")))}.values()
        )
        if len(joined) != self._last_arrival[0]:
            self._last_arrival = len(joined), time.monotonic()
        silences = self._link.silences(host.name for host in joined)
        live = [host for host in joined if silences[host.name] < self._settings.replaced_after_s]
        # The later of two that differ leaves, once the earlier has had the time to fall silent.
        if live and not self._is_like(live[0]):
            if time.monotonic() - self._last_arrival[1] > self._settings.lost_after_s:
                raise ValueError(
                    f"{live[0].address} has another --num_nodes, --num_gpus or script's command "
                    f"in job {self._job.name!r}. Give all hosts of a job the same, and each job "
                    "its own --rdzv_id"
                )
            return []
        return list(filter(self._is_like, live))

    def _is_like(self, host: Host) -> bool:
        """In a range, the global batch is kept by counting hosts."""
        job = self._job
        is_same_job = (host.counts, host.command) == (job.counts, job.command)
        return is_same_job and (len(job.counts) == 1 or host.ranks == job.ranks)

    def _choose(self, live: list[Host]) -> list[Host]:
        """The members, or none if it is too early to say."""
        before = [host.name for host in self.members]
        expected = {*before, *(host.name for host in self._joined_before)}
        absent = self._link.silences(expected - {host.name for host in live}).values()
        if any(silence < self._settings.replaced_after_s for silence in absent):
            return []
        hosts = sorted(live, key=lambda host: host.name not in before)
        if self._job.node_rank is not None:
            by_rank = {host.node_rank: host for host in reversed(hosts)}
            everyone = range(self._job.counts[0])
            return [by_rank[n] for n in everyone] if by_rank.keys() >= set(everyone) else []
        size = self._size_for(len(hosts))
        is_last_call_over = (
            time.monotonic() - self._last_arrival[1] > self._settings.last_call_timeout
        )
        if size == self._job.counts[-1] or 0 < len(before) <= size or is_last_call_over:
            return _in_their_places(hosts[:size], before)
        return []

    def _is_spare(self) -> bool:
        return self._ranks_store is None and bool(self.members) and not self._is_cut_off

    def _size_for(self, hosts: int) -> int:
        return max((count for count in self._job.counts if count <= hosts), default=0)

    def _stand_by(self) -> None:
        """As a spare, for as long as the members are alive."""
        if not (working := [host for host in self.members if not self._has_finished(host)]):
            self._end_round(End.FINISHED, "the job has finished")
        if not working or self._look_for_silence(working):
            return
        self._extend_deadline()
        if self._size_for(len(self._live_hosts())) > len(self.members):
            self._end_round(End.RESTART, f"{self._address()} has joined")
        elif self._ranks_store is not None:
            logger.info("the job has its %d hosts, so this one waits as a spare", len(self.members))
            self._ranks_store = None
        time.sleep(self._settings.keep_alive_interval / 4)

    def _watch(self) -> None:
        if self.end is not None:
            return
        with self._reaching_store():
            if not self._is_running:  # The store is a new one.
                logger.warning("starting all ranks again, because the rendezvous is a new one")
                self.end = End.LOST_HOST
                return
            self._extend_deadline()
            if self._is_done:
                self._link.call("set", self._key(f"done/{self._link.name}"), "")
            after = self._place() + 1
            for host in self.members[after:] + self.members[:after]:
                if not self._has_finished(host):
                    self._look_for_silence([host])
                    break
            else:
                self._end_round(End.FINISHED, "the job has finished")
            if end := self._link.read(self._key("end")):
                self.end, self._why = _read_end(end)
        # Where the store may live on, other hosts may take this job over, which must not run twice.
        is_late = time.monotonic() - self._reached > self._settings.lost_after_s
        if self._is_cut_off and is_late and not self._link.is_refused and not self._is_done:
            logger.warning("stopping the ranks, because this host cannot reach the rendezvous")
            self.end = End.LOST_HOST

    def _has_finished(self, host: Host) -> bool:
        return bool(self._link.call("check", [self._key(f"done/{host.name}")]))

    def _look_for_silence(self, hosts: Sequence[Host]) -> bool:
        silences = self._link.silences(host.name for host in hosts)
        lost = [host for host in hosts if silences[host.name] > self._settings.lost_after_s]
        if lost:
            self._end_round(End.LOST_HOST, f"{lost[0].address} does not answer")
        return bool(lost)

    def _stop(self, end: End, why: str) -> None:
        """Ends the round in which this host ran ranks, if any. `why` gets its address."""
        if self._is_running:
            self._end_round(end, why.format(self._address()))
            self._is_running = False

    def _end_round(self, end: End, why: str) -> tuple[End, str]:
        return _read_end(self._link.settle(self._key("end"), json.dumps([end.value, why])))

    @contextlib.contextmanager
    def _reaching_store(self) -> Iterator[None]:
        """The block ends early if the store does not answer."""
        with contextlib.suppress(store.StoreLostError):
            self._link.connect()
            if self._link.identity != self._identity:
                self._link.expect(host.name for host in self.members)
                self._identity, self._is_running = self._link.identity, False
                self._round, self._joined_round, self._joined_before = 0, -1, []
        try:
            yield
            self._is_cut_off, self._reached = False, time.monotonic()
        except store.StoreLostError:
            if not self._is_cut_off:
                logger.warning("waiting for the rendezvous at %s", self._link.endpoint)
            self._is_cut_off = True

    def _let_others_read_the_end(self) -> None:
        deadline = time.monotonic() + 2 * self._settings.lost_after_s
        with contextlib.suppress(store.StoreLostError):
            hosts = self.members + _read_hosts(self._link.read(self._key("joined")))
            while time.monotonic() < deadline:
                silences = self._link.silences(host.name for host in hosts).values()
                if all(silence > self._settings.replaced_after_s for silence in silences):
                    break
                time.sleep(_POLL_S)

    def _extend_deadline(self) -> None:
        self._deadline = time.monotonic() + self._settings.join_timeout

    def _place(self) -> int:
        return next((i for i, host in enumerate(self.members) if host.name == self._link.name), -1)

    def _address(self) -> str:
        return self._job.local_address or own_address(self._job.host)

    def _key(self, name: str) -> str:
        return f"{self._round}/{name}"


def _serve_if_here(job: Job) -> dist.TCPStore | None:
    must = job.settings.is_host
    if must is None and job.node_rank is not None:
        must = job.node_rank == 0
    if must is None and is_this_host(job.host):
        with contextlib.suppress(OSError):  # Another process of this host serves it.
            return store.serve(job.port)
    return store.serve(job.port) if must else None


def _in_their_places(hosts: list[Host], before: list[str]) -> list[Host]:
    """Hosts keep their numbers where they can, and new ones fill the gaps by address."""
    kept = {before.index(host.name): host for host in hosts if host.name in before[: len(hosts)]}
    others = [host for host in hosts if host not in kept.values()]
    others.sort(key=lambda host: (len(host.address), host.address))
    return [kept.get(place) or others.pop(0) for place in range(len(hosts))]


def _write_hosts(hosts: Sequence[Host]) -> str:
    return "".join(json.dumps(dataclasses.asdict(host)) + "\n" for host in hosts)


def _read_hosts(text: str) -> list[Host]:
    return [Host(**json.loads(line)) for line in text.splitlines()]


def _read_end(text: str) -> tuple[End, str]:
    end, why = json.loads(text)
    return End(end), why
