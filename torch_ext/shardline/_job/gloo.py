"""Connects the hosts through Gloo, or says which rank has kept them from being made.

The ranks give each other their addresses, and connect when they first need each other. A rank that
waits for those addresses cannot tell who holds them up, and heeds no Ctrl-C. So:

1. A thread posts this rank's address, which only rank 0 reads. It takes part in spreading the
   addresses, and then counts this rank as connected.
2. The caller waits until all ranks are. It sets an alarm in the store if Gloo fails, if a rank has
   left the default group, or at the deadline.
3. Each rank that sees the alarm reports in, with Gloo's error if it has one. Those that do
   not answer are the cause. If all answer, the cause is in their errors.
"""

import base64
import os
import threading
import time
from collections.abc import Iterable

import torch.distributed as dist

from shardline import _native
from shardline._job.health.failure import Failure, error_on
from shardline._job.interface import VARIABLE, settle_interface
from shardline._job.open_files import raise_limit
from shardline._job.rendezvous import Rendezvous, pauses
from shardline._job.sockets import kept_from_children

_ALARM = "gloo alarm"
_ALL_CONNECTED = "all connected"
_LOOK_S = 0.2
_VOTE_S = 3.0
_REMEDY = (
    f"Check that the hosts reach each other, and choose their interface by {VARIABLE}. "
    "If a rank has run out of open files, raise `ulimit -n`"
)


def connect_over_gloo(
    rendezvous: Rendezvous, lanes: Iterable[int], timeout_s: float
) -> _native.GlooLinks:
    """Collective. Each lane will have its own connections."""
    raise_limit(rendezvous.size)
    settle_interface(rendezvous, timeout_s)
    return _Connecting(rendezvous, lanes, timeout_s).links


class _Connecting:
    def __init__(self, rendezvous: Rendezvous, lanes: Iterable[int], timeout_s: float) -> None:
        self.links = _native.GlooLinks(rendezvous.rank, rendezvous.size)
        self._rendezvous = rendezvous
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._steps_done = 0
        self._error = ""
        self._cancelled = threading.Event()
        thread = threading.Thread(
            target=self._connect, args=(list(lanes),), name="shardline gloo", daemon=True
        )
        thread.start()
        try:
            with rendezvous.naming_a_lost_store():
                if not self._all_connect():
                    raise self._agree_on_failure()
            thread.join()
        except BaseException:
            self._cancelled.set()
            self.links.disconnect()
            thread.join(_LOOK_S)
            raise

    def _connect(self, lanes: list[int]) -> None:
        rendezvous = self._rendezvous
        try:
            self._listen(lanes)
            rendezvous.post("address", base64.b64encode(self.links.address()).decode())
            self._steps_done = 1
            addresses = {}
            if rendezvous.rank == 0:
                addresses = rendezvous.collect(
                    "address", self._timeout_s, lambda _: self._cancelled.is_set()
                )
                if len(addresses) < rendezvous.size:
                    return
            self.links.connect(b"".join(map(base64.b64decode, addresses.values())))
            self._steps_done = 2
            if rendezvous.is_last_at("connected"):
                rendezvous.store.set(_ALL_CONNECTED, "")
        except Exception as error:
            self._error = str(error) or repr(error)

    def _listen(self, lanes: list[int]) -> None:
        # Or data that was meant to be encrypted would travel in the clear.
        if (transport := os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")) != "TCP":
            raise ValueError(f"GLOO_DEVICE_TRANSPORT is {transport}, and Shardline has only TCP")
        interfaces = os.environ.get(VARIABLE, "").split(",")
        with kept_from_children():
            for lane in lanes:
                self.links.listen(lane, interfaces[lane % len(interfaces)])

    def _all_connect(self) -> bool:
        rendezvous = self._rendezvous
        next_look = time.monotonic() + _LOOK_S
        for now in pauses():
            if rendezvous.store.check([_ALL_CONNECTED]):
                return True
            if self._error or now >= self._deadline:
                break
            if now >= next_look:
                if rendezvous.store.check([_ALARM]) or rendezvous.departed(range(rendezvous.size)):
                    break
                next_look = now + _LOOK_S
        return rendezvous.store.check([_ALL_CONNECTED])  # A rank may have finished and left.

    def _agree_on_failure(self) -> dist.DistBackendError:
        """The ranks that are left say how far they have come, and all name the same culprit."""
        rendezvous = self._rendezvous
        own = "late" if time.monotonic() >= self._deadline else "broken"
        late = rendezvous.store.compare_set(_ALARM, "", own) == b"late"
        rendezvous.post("present", [self._error, self._steps_done])
        failure = rendezvous.decide("culprit", lambda: self._judge(late).to_json(), 2 * _VOTE_S)
        rendezvous.leave()
        return rendezvous.error(failure)

    def _judge(self, late: bool) -> Failure:
        rendezvous = self._rendezvous
        answers = rendezvous.collect(
            "present", _VOTE_S, lambda ranks: len(rendezvous.departed(ranks)) == len(ranks)
        )
        if missing := [rank for rank in range(rendezvous.size) if rank not in answers]:
            return rendezvous.absence(missing, self._timeout_s, exited=not late)
        # Of the ranks that are furthest behind, the others wait for the first.
        failed = [rank for rank, (error, _) in answers.items() if error and not late]
        rank = failed[0] if failed else min(answers, key=lambda rank: answers[rank][1])
        cause = answers[rank][0] or f"it was not done within {self._timeout_s:g} s"
        text = f"Gloo could not connect the hosts: {cause}. {_REMEDY}"
        return error_on(rendezvous.job_ranks[rank], text)
