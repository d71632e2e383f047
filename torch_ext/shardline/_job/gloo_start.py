"""Makes the connections of Gloo groups, or says which rank has kept them from being made.

Gloo waits for a lost rank until its deadline, heeds no Ctrl-C, and names nobody in its errors. So:

1. A thread makes the groups, and then posts that this rank is connected.
2. The caller waits until all ranks are. It sets an alarm in the store if Gloo fails, if a rank has
   left the default group, or at the deadline.
3. Each rank that sees the alarm reports in, with Gloo's error if it has one. Those that do
   not answer are the cause. If all answer, the cause is in their errors.
"""

import contextlib
import datetime
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from shardline._job.health.failure import error_on
from shardline._job.rendezvous import Rendezvous
from shardline._job.sockets import kept_from_children

_ALARM = "gloo alarm"
_LOOK_S = 0.2
_VOTE_S = 3.0
_REMEDY = "Check that the hosts reach each other, and choose their interface by GLOO_SOCKET_IFNAME"


class _PollingStore(dist.Store):
    """torch's stores let no other thread in while one waits. This one's waits can be ended, too."""

    def __init__(self, store: dist.Store) -> None:
        super().__init__()
        self._store = store
        self.cancelled = threading.Event()
        self.is_waiting = False

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        pause, self.is_waiting = 0.0005, True
        while not self._store.check(keys):
            if self.cancelled.wait(pause):
                raise _CancelledError
            pause = min(2 * pause, 0.05)
        self.is_waiting = False

    def clone(self) -> dist.Store:
        return self


class _CancelledError(Exception):
    pass


class GlooGroups:
    """One group for each lane, in `by_lane`. They need this object for as long as they live."""

    def __init__(self, rendezvous: Rendezvous, lanes: Iterable[int], timeout_s: float) -> None:
        """Collective."""
        self.by_lane: dict[int, Any] = {}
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
        place = (self._rendezvous.rank, self._rendezvous.size)
        timeout = datetime.timedelta(seconds=self._timeout_s)
        try:
            with contextlib.suppress(_CancelledError), kept_from_children():
                for lane in lanes:
                    store = dist.PrefixStore(f"gloo/{lane}", self._store)
                    self.by_lane[lane] = dist.ProcessGroupGloo(store, *place, timeout)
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
        rendezvous.post("present", [self._error, len(self.by_lane), self._store.is_waiting])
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
