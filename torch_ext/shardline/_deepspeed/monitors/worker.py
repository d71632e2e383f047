"""Runs a monitor's work on a thread, so that its failures and stalls do not reach training."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable

from shardline._util.logging import logger

_MOST_JOBS = 10_000


def at_exit(function: Callable[[], None]) -> None:
    """Calls it when this process's main thread ends, before what has been registered so far.

    `atexit` would come after Comet's handler, and never in a process of `multiprocessing`.
    """
    pid = os.getpid()

    def call() -> None:
        try:
            if os.getpid() == pid:
                function()
        except Exception as error:  # It would keep the other handlers from running.
            logger.error("a monitor has failed at the exit: %s", error)

    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        threading._register_atexit(call)  # type: ignore[attr-defined]


class Worker:
    """Runs jobs in order. It has a thread only while there are jobs."""

    def __init__(self, section: str) -> None:
        self._section = section
        self._jobs: collections.deque[Callable[[], None]] = collections.deque()  # The first runs.
        self._changed = threading.Condition()
        self._last_job_s = 0.0
        self._failing = False
        self._overflowing = False
        self._given_up = False

    def run(self, job: Callable[[], None], wait_s: float) -> None:
        """Waits for the job, but not if the last one has taken longer than that, or still runs."""
        with self._changed:
            if len(self._jobs) >= _MOST_JOBS:
                if not self._overflowing:
                    logger.error("the monitor %r is stuck, so values are lost", self._section)
                self._overflowing = True
                return
            self._jobs.append(job)
            if len(self._jobs) > 1:
                return
        try:
            threading.Thread(target=self._serve, name="monitor", daemon=True).start()
        except RuntimeError:  # The interpreter is exiting, and starts no more threads.
            self._serve()
        if self._last_job_s < wait_s and not self._wait(wait_s):
            logger.warning("the monitor %r is slow, and training does not wait", self._section)

    def expect_quick_job(self) -> None:
        """After one that says nothing about the next."""
        self._last_job_s = 0

    def drain(self, wait_s: float) -> None:
        """After a wait in vain it waits no more."""
        if not self._given_up and not self._wait(wait_s):
            self._given_up = True
            logger.error("the monitor %r has not taken its last values", self._section)

    def _wait(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._jobs, seconds)

    def _serve(self) -> None:
        while True:
            start = time.monotonic()
            try:
                self._jobs[0]()
                self._failing = False
            except BaseException as error:  # A library may even call `sys.exit`.
                if not self._failing:
                    kind = type(error).__name__
                    text = "the monitor %r has failed, and training goes on. %s: %s"
                    logger.error(text, self._section, kind, error)
                self._failing = True
            with self._changed:
                self._last_job_s = time.monotonic() - start
                self._jobs.popleft()
                if not self._jobs:
                    self._overflowing = False
                    self._changed.notify_all()
                    return
