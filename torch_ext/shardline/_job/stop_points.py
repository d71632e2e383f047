"""Has Ctrl-C stop all ranks between the same two calls of an engine, where they can save together.

The signal finds one rank in its data loader, and another already in a pass that needs the first.
So while ranks train together, a handler takes the place of Python's own for SIGINT:

1. A rank that has the signal counts itself in the store, under the call that it has ended last.
2. If all ranks are counted there within a moment, all raise KeyboardInterrupt.
3. Otherwise it goes on, and tries again after each further call. A call with a collective in it
   brings the ranks together.

A rank raises alone if the others seem to have no signal, if it makes no further call, if it is held
up by another rank, or on a second Ctrl-C. Without a signal, none of this touches the store.
"""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType

from shardline._job.connection import JobConnection
from shardline._util import interrupts

# How long a rank waits for the others after one call.
_ATTEMPT_S = 0.3
# A rank gives up after that many attempts and this time, or after this time without a call.
_MOST_ATTEMPTS = 4
_GIVE_UP_S = 2.0


class StopPoints:
    """Counts one engine's calls, which must tell it inside their sections of `interrupts`."""

    def __init__(self, connection: JobConnection, is_pipeline: bool) -> None:
        self.connection = connection
        self._is_pipeline = is_pipeline
        self.last_call = 0.0
        self._steps = self._passes = self._stops = 0

    def after_pass(self) -> None:
        self._passes += 1
        self._after_call()

    def after_step(self) -> None:
        """Ranks may make different numbers of forward passes, so those count from here."""
        self._steps, self._passes = self._steps + 1, 0
        self._after_call()

    def _after_call(self) -> None:
        if self.connection.rendezvous.size > 1 and interrupts.is_holding():
            self.last_call = time.monotonic()
            _handler.follow(self)

    def may_stop(self) -> bool:
        """A pipeline's stages are between the same two calls only after a step."""
        return not (self._is_pipeline and self._passes)

    def agree(self) -> bool:
        """Whether all ranks stop here. The first that knows decides for all."""
        rendezvous = self.connection.rendezvous
        store, key = rendezvous.store, f"stop/{self._stops}/{self._steps}/{self._passes}"
        deadline = time.monotonic() + _ATTEMPT_S
        all_came = rendezvous.is_last_at(key)
        while not all_came and not store.check([key]) and time.monotonic() < deadline:
            time.sleep(0.01)
        stops = store.compare_set(key, "", "stop" if all_came else "go") == b"stop"
        self._stops += stops
        return stops

    def close(self) -> None:
        """Gives SIGINT back to Python, until the next call of another engine."""
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(signal.SIGINT) is _handler:
            signal.signal(signal.SIGINT, signal.default_int_handler)


class _Handler:
    def __init__(self) -> None:
        self._points: Callable[[], StopPoints | None] = lambda: None
        # While a signal has not been raised yet, this sends it again if no call does.
        self._timer: threading.Timer | None = None
        self._is_retry = False
        self._since = 0.0
        self._attempts = 0

    def follow(self, points: StopPoints) -> None:
        self._points = weakref.ref(points)
        interrupts.replace_handler(signal.SIGINT, signal.default_int_handler, self)
        if self._timer is not None and self._timer.is_alive():
            self._is_retry = True
            interrupts.raise_afterwards(signal.SIGINT)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        points = self._points()
        timer, self._timer = self._timer, None
        if timer is None:
            self._since, self._attempts = time.monotonic(), 0
        else:
            timer.cancel()
            timer.join()
        is_repeat = timer and not self._is_retry and self._age_s() > interrupts.REPEAT_S
        self._is_retry = False
        if points is None or is_repeat or self._raises_now(points):
            raise KeyboardInterrupt
        self._timer = threading.Timer(_GIVE_UP_S, self._retry, (threading.get_ident(),))
        self._timer.daemon = True
        self._timer.start()

    def _raises_now(self, points: StopPoints) -> bool:
        is_idle = time.monotonic() - points.last_call >= _GIVE_UP_S
        # Inside a section, a handler runs only if it can wait no longer.
        if is_idle or interrupts.is_holding() or os.getpid() != points.connection.pid:
            return True
        if any(waiter.is_held_up() for waiter in interrupts.waiters):
            return True
        if not points.may_stop():
            return False
        self._attempts += 1
        try:
            if points.connection.native.failed() or points.agree():
                return True
        except RuntimeError:  # The connection is closed, or the store is lost.
            return True
        return self._attempts >= _MOST_ATTEMPTS and self._age_s() >= _GIVE_UP_S

    def _age_s(self) -> float:
        return time.monotonic() - self._since

    def _retry(self, thread: int) -> None:
        self._is_retry = True
        signal.pthread_kill(thread, signal.SIGINT)


_handler = _Handler()
