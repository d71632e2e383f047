"""Connects the hosts through Gloo, or says which rank has kept them from being made.

Gloo waits for a lost rank until its deadline, heeds no Ctrl-C, and names nobody in its errors. So:

1. A thread makes the connections, and then posts that this rank is connected.
2. The caller waits until all ranks are. It sets an alarm in the store if Gloo fails, if a rank has
   left the default group, or at the deadline.
3. Each rank that sees the alarm reports in, with Gloo's error if it has one. Those that do
   not answer are the cause. If all answer, the cause is in their errors.
"""

import os
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from shardline import _native
from shardline._job.health.failure import error_on
from shardline._job.rendezvous import Rendezvous
from shardline._job.sockets import kept_from_children

_ALARM = "gloo alarm"
_LOOK_S = 0.2
_VOTE_S = 3.0
_REMEDY = "Check that the hosts reach each other, and choose their interface by GLOO_SOCKET_IFNAME"


def connect_over_gloo(
    rendezvous: Rendezvous, lanes: Iterable[int], timeout_s: float
) -> _native.GlooLinks:
    """Collective. Gives each lane its own connections."""
    return _Connecting(rendezvous, lanes, timeout_s).links


class _PollingStore:
    """torch's stores let no other thread in while one waits. This one's waits can be ended, too."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self.prefix = ""
        self.cancelled = threading.Event()
        self.is_waiting = False

    def set(self, key: str, value: Any) -> None:
        self._store.set(self.prefix + key, value)

    def get(self, key: str) -> bytes:
        pause, self.is_waiting = 0.0005, True
        while not self._store.check([self.prefix + key]):
            if self.cancelled.wait(pause):
                raise RuntimeError("the wait for an address was cancelled")
            pause = min(2 * pause, 0.05)
        self.is_waiting = False
        return self._store.get(self.prefix + key)


class _Connecting:
    def __init__(self, rendezvous: Rendezvous, lanes: Iterable[int], timeout_s: float) -> None:
        self.links = _native.GlooLinks(rendezvous.rank, rendezvous.size)
        self._connected = 0  # Lanes.
        self._rendezvous = rendezvous
        self._store = _PollingStore(rendezvous.store)
        self._timeout_s = timeout_s
        self._deadline = time.monotonic() + timeout_s
        self._error = ""
        thread = threading.Thread(
            target=self._connect, args=(list(lanes),), name="shardline gloo", daemon=True
        )
        thread.start()
        try:
            with rendezvous.naming_a_lost_store():
                if not self._all_connect(thread):
                    raise self._agree_on_failure()
        except BaseException:
            self._store.cancelled.set()
            thread.join(_LOOK_S)
            raise

    def _connect(self, lanes: list[int]) -> None:
        interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
        try:
            # Or data that was meant to be encrypted would travel in the clear.
            if (transport := os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP")) != "TCP":
                raise ValueError(
                    f"GLOO_DEVICE_TRANSPORT is {transport}, and Shardline has only TCP"
                )
            with kept_from_children():
                for lane in lanes:
                    self._store.prefix = f"gloo/{lane}/"
                    interface = interfaces[lane % len(interfaces)]
                    self.links.connect(lane, self._store, interface, self._timeout_s)
                    self._connected += 1
        except Exception as error:
            self._error = str(error) or repr(error)

    def _all_connect(self, thread: threading.Thread) -> bool:
        rendezvous = self._rendezvous

        def is_in_vain(missing: Iterable[int]) -> bool:
            late = time.monotonic() >= self._deadline
            return late or rendezvous.store.check([_ALARM]) or bool(rendezvous.departed(missing))

        thread.join(_LOOK_S)
        while thread.is_alive():
            if is_in_vain(range(rendezvous.size)):
                return False
            thread.join(_LOOK_S)
        if self._error:
            return False
        rendezvous.post("connected", True)
        connected = rendezvous.collect("connected", self._deadline - time.monotonic(), is_in_vain)
        return len(connected) == rendezvous.size

    def _agree_on_failure(self) -> dist.DistBackendError:
        """The ranks that are left say how far they have come, and all name the same culprit."""
        rendezvous = self._rendezvous
        own = "late" if time.monotonic() >= self._deadline else "broken"
        late = rendezvous.store.compare_set(_ALARM, "", own) == b"late"
        rendezvous.post("present", [self._error, self._connected, self._store.is_waiting])
        answers = rendezvous.collect(
            "present", _VOTE_S, lambda ranks: len(rendezvous.departed(ranks)) == len(ranks)
        )
        if missing := [rank for rank in range(rendezvous.size) if rank not in answers]:
            failure = rendezvous.absence(missing, self._timeout_s, exited=not late)
        else:
            # After the deadline, Gloo's errors are only those of ranks that waited in vain. Of the
            # ranks that are furthest behind, those that wait for an address are held up too.
            failed = [rank for rank, (error, *_) in answers.items() if error and not late]
            rank = failed[0] if failed else min(answers, key=lambda rank: answers[rank][1:])
            cause = answers[rank][0] or f"it was not done within {self._timeout_s:g} s"
            text = f"Gloo could not connect the hosts: {cause}. {_REMEDY}"
            failure = error_on(rendezvous.job_ranks[rank], text)
        rendezvous.leave()
        return dist.DistBackendError(failure.describe())
