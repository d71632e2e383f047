"""A failing exit status, for an error that comes when no caller is left to take it."""

import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable

_failed_pids: set[int] = set()  # A forked child does not inherit its parent's failure.


def fail() -> None:
    """The process will exit with status 1, after all of Python's own cleaning up."""
    if os.getpid() not in _failed_pids:
        _failed_pids.add(os.getpid())
        libc = ctypes.CDLL(None)  # Python ignores what its own exit handlers raise.
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def also_in_worker(finish: Callable[[], object]) -> None:
    """A forked worker of `multiprocessing` runs no exit handlers. This has it call `finish`."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _finish_worker, (finish,), exitpriority=-sys.maxsize)


def _finish_worker(finish: Callable[[], object]) -> None:
    finish()
    if os.getpid() in _failed_pids:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
