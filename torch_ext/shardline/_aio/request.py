"""The future of one read or write."""

import math
import os
import threading
import time
from collections.abc import Callable

from shardline import _native


class Request:
    """One read or write. The handle keeps its tensor alive until it has ended."""

    def __init__(
        self,
        events: list[_native.IoRequest],
        finish: Callable[[], None] | None,
        release: Callable[[], None],
    ) -> None:
        """`finish` runs once if all events succeed, and then `release` in any case."""
        self._events = events
        self._finish = finish
        self._release: Callable[[], None] | None = release
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._reported = False

    def done(self) -> bool:
        """Whether it has ended, well or not. Does not wait for the disk."""
        return self._settle(0)

    def wait(self, timeout: float | None = None) -> None:
        """Raises the request's error, if it has one.

        After `timeout` seconds it raises TimeoutError. Then, as after Ctrl-C, the request goes on.
        """
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"timeout must not be negative, and is {timeout}")
        if not self._settle(math.inf if timeout is None else timeout):
            raise TimeoutError(f"the request has not ended within {timeout} s, and goes on")
        self._reported = True
        if self._error is not None:
            raise self._error

    @property
    def _settled(self) -> bool:
        return self._release is None

    def _settle(self, seconds: float = math.inf) -> bool:
        """Returns whether it has ended, and keeps its error. Each event has its own deadline."""
        if self._settled:
            return True
        if os.getpid() != self._pid:
            raise RuntimeError("a forked process cannot wait for its parent's request")
        deadline = time.monotonic() + seconds
        for event in self._events:
            while not event.wait(deadline - time.monotonic()):
                if time.monotonic() >= deadline:
                    return False
        with self._lock:
            if (release := self._release) is not None:
                try:
                    for event in self._events:
                        event.check()
                    if self._finish is not None:
                        self._finish()
                except Exception as error:
                    self._error = error.with_traceback(None)  # Its frames hold the tensor.
                self._finish = self._release = None
                release()
        return True
