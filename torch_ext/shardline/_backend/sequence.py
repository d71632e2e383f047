"""Runs a group's collectives one at a time, in the order of the calls."""

import collections
import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardline._backend.lifetime import GroupLifetime
from shardline._backend.work import Work

# As in torch_ext/interruptible.h.
_GRACE_S = 1.0


class Queued(Work):
    def __init__(
        self, lifetime: GroupLifetime, job: Callable[[], None], results: Sequence[Tensor]
    ) -> None:
        super().__init__(results, lifetime.spawn)
        self._lifetime = lifetime
        self._job: Callable[[], None] | None = job
        self._error: Callable[[], Exception] | None = None
        self.ended = threading.Event()

    def run(self) -> None:
        job, self._job = self._job, None
        try:
            if job is not None:
                job()
        except ValueError as error:
            self._error = functools.partial(ValueError, *error.args)
        except Exception as error:
            self._error = functools.partial(dist.DistBackendError, *self._lifetime.fail(error).args)

    def _finish(self, limit_s: float) -> bool:
        """The operation has a deadline of its own."""
        try:
            ended = self.ended.wait(min(limit_s, threading.TIMEOUT_MAX))
        except KeyboardInterrupt:
            if not self.ended.wait(_GRACE_S):
                self._lifetime.interrupt()
            raise
        if ended and self._error:
            raise self._error()
        return ended


class Sequencer:
    """A call that waits runs on its own thread if nothing is queued. A worker runs the rest."""

    def __init__(self, lifetime: GroupLifetime) -> None:
        self.count = 0
        self._lifetime = lifetime
        self._turn = threading.Lock()
        self._caller = 0  # The thread that has the turn.
        self._pending: collections.deque[Queued] = collections.deque()
        self._inbox: queue.SimpleQueue[Queued | None] = queue.SimpleQueue()
        self._posting = threading.Lock()
        self._has_worker = False

    def run(self, function: Callable[[Any, float], None], call: Any, timeout_s: float) -> None:
        if self._pending or not self._turn.acquire(False):
            self.post(functools.partial(function, call, timeout_s), ()).wait()
            return
        try:
            self._caller = threading.get_ident()
            self._lifetime.waiters.add(self._caller)
            self.count += 1
            function(call, timeout_s)
        except RuntimeError as error:
            if not self._lifetime.connection.native.failed():
                raise
            raise self._lifetime.fail(error) from None
        finally:
            self._lifetime.waiters.discard(self._caller)
            self._caller = 0
            self._turn.release()

    def post(self, job: Callable[[], None], results: Sequence[Tensor]) -> Work:
        if self.interrupts_a_call():
            raise RuntimeError(
                "a signal handler cannot use a process group that it has interrupted"
            )
        if os.getpid() != self._lifetime.connection.pid:
            raise RuntimeError("a forked process cannot use its parent's group")
        work = Queued(self._lifetime, job, results)
        with self._posting:
            self._lifetime.check()
            if not self._has_worker:
                self._lifetime.spawn(self._serve)
                self._has_worker = True
            self.count += 1
            self._pending.append(work)
            self._inbox.put(work)
        return work

    def interrupts_a_call(self) -> bool:
        return self._caller == threading.get_ident()

    def is_busy(self) -> bool:
        return bool(self._pending)

    def drain(self) -> None:
        """Waits for what is queued, whose errors stay with their works."""
        for work in list(self._pending)[-1:]:
            with contextlib.suppress(RuntimeError, ValueError):
                work.wait()

    def stop(self) -> None:
        with self._posting:
            self._lifetime.refusal = (
                self._lifetime.refusal or "the process group has been destroyed"
            )
            self._inbox.put(None)

    def _serve(self) -> None:
        while work := self._inbox.get():
            with self._turn:
                work.run()
            self._pending.popleft()
            work.ended.set()
            del work  # Its tensors.
