"""Holds back Python's signal handlers while an exception from one would leave the engine torn.

Python runs a handler between any two steps of the main thread. A KeyboardInterrupt could so leave
a weight gathered for ever, or come between an update and the counters and the scheduler that go
with it. There are two kinds of section, which nest:

- In `atomic`, a handler waits for the section's end.
- In `patient`, which is for a pass through the user's model, it waits too, so that ranks which get
  the signal in the same pass leave it at the same point. But the model may do anything, so the
  handler runs after all if the signal is repeated or the pass takes too long.

In both, SIGINT's handler may end a long wait for other ranks or a GPU, as torch_ext/interruptible.h
says. The handlers are replaced only for the outermost section, and other threads are left alone.
"""

import _thread
import contextlib
import ctypes
import functools
import importlib
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, ParamSpec, Protocol, TypeVar

from shardline import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")

# The public module turns handlers into enums, which takes ten times as long as the rest.
_signal: Any = importlib.import_module("_signal")
# Those that programs stop on.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
_NUMBERS: list[int] = [getattr(_signal, name) for name in _NAMES]
_sigaction = ctypes.PyDLL(None).sigaction
_Sigaction = ctypes.c_uint64 * 32  # Room for a `struct sigaction`.
_PATIENCE_S = 10.0
# Launchers may send a signal twice, and only a later one counts as the user's second.
REPEAT_S = 0.5
_REMINDER_S = 0.25


class Waiter(Protocol):
    def is_held_up(self) -> bool:
        """Whether an operation has been waiting for other ranks for long."""

    def has_main_thread(self) -> bool:
        """Whether the main thread is in a call of the engine."""


waiters: weakref.WeakSet[Waiter] = weakref.WeakSet()


class _Reminder:
    """Sends the held signals again, because a handler cannot run by itself in a wait.

    It starts in a handler, which may have interrupted `threading`, so it does without that module.
    """

    def __init__(self, pending: set[int], thread: int) -> None:
        self._since = time.monotonic()
        self.has_sent = False
        self._stop, self._stopped = _thread.allocate_lock(), _thread.allocate_lock()
        self._stop.acquire()
        self._stopped.acquire()
        _thread.start_new_thread(self._run, (pending, thread))

    def age_s(self) -> float:
        return time.monotonic() - self._since

    def stop(self) -> None:
        self._stop.release()
        self._stopped.acquire()

    def _run(self, pending: set[int], thread: int) -> None:
        while not self._stop.acquire(timeout=_REMINDER_S):
            for number in pending.copy():
                if number == signal.SIGINT or self.age_s() >= _PATIENCE_S:
                    self.has_sent = True
                    signal.pthread_kill(thread, number)
        self._stopped.release()


def _swap_handler(number: int, handler: Callable[[int, FrameType | None], object]) -> None:
    """From one of Python's handlers to another. Unlike `signal.signal`, it keeps what lies below
    them: the flags, and a handler in C that calls Python's, as `faulthandler`'s does."""
    action = _Sigaction()
    _sigaction(number, None, action)
    _signal.signal(number, handler)
    _sigaction(number, action, None)


class _Hold:
    """The main thread's sections, and the signals that have come in them."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self.own = self._on_signal
        self.reset()

    def reset(self) -> None:
        """A forked child may never leave the sections that its parent was in."""
        self.thread = threading.main_thread().ident or 0
        self.depth = self.atomic_depth = 0
        self.is_urgent = self._is_deciding = False
        self.pending: set[int] = set()
        self._reminder: _Reminder | None = None

    def begin(self) -> None:
        """Enters the outermost section. A handler may raise until it has been replaced."""
        self.depth = 1
        try:
            for number in _NUMBERS:
                if callable(handler := _signal.getsignal(number)) and handler is not self.own:
                    self.handlers[number] = handler
                    _swap_handler(number, self.own)
        except BaseException:
            self.end()
            raise

    def end(self) -> None:
        """Leaves the outermost section. A handler may raise as soon as it is back."""
        due = self._take()
        try:
            for number, handler in self.handlers.items():
                if _signal.getsignal(number) is self.own:
                    _swap_handler(number, handler)
        finally:
            self.depth = 0
            if due := due | self._take():
                self._run(due)

    def deliver(self) -> None:
        self._run(self._take())

    def _take(self) -> set[int]:
        if reminder := self._reminder:
            reminder.stop()
            _signal.pthread_sigmask(signal.SIG_BLOCK, ())  # Runs the handler of a last reminder.
            self._reminder = None
        due, self.pending, self.is_urgent = self.pending, set(), False
        return due

    def _run(self, due: set[int]) -> None:
        """Each handler runs, even if one raises."""
        with contextlib.ExitStack() as stack:
            for number in due:
                stack.callback(self.handlers[number], number, sys._getframe())

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.depth:  # An exception has kept `end` from putting the handler back.
            self.handlers[number](number, frame)
            return
        is_known = number in self.pending
        self.pending.add(number)
        if self._is_deciding:
            return
        self._is_deciding = True
        try:
            ends_a_wait, may_leave = self._decide(number, is_known)
        finally:
            self._is_deciding = False
        if frame is not None and frame.f_globals is globals():
            return  # An exception here would leave the counts wrong.
        if ends_a_wait:  # Other handlers could not use the engine from inside its call.
            self.pending = self._take() - {number}
            self._run({number})
        elif may_leave and not self.atomic_depth:
            self.deliver()

    def _decide(self, number: int, is_known: bool) -> tuple[bool, bool]:
        """Whether the handler must end a wait in the engine, and whether it may end a pass."""
        reminder = self._reminder = self._reminder or _Reminder(self.pending, self.thread)
        is_repeat = is_known and not reminder.has_sent and reminder.age_s() > REPEAT_S
        reminder.has_sent = False
        self.is_urgent |= is_repeat or reminder.age_s() >= _PATIENCE_S
        if number == signal.SIGINT and _native.in_stalled_wait():
            return True, True
        held_up = [w for w in waiters if w.is_held_up()] if number == signal.SIGINT else []
        return any(w.has_main_thread() for w in held_up), self.is_urgent or bool(held_up)


_hold = _Hold()
os.register_at_fork(after_in_child=_hold.reset)


class _Section:
    """A context manager, and a decorator."""

    def __init__(self, *, is_atomic: bool) -> None:
        self._is_atomic = is_atomic

    def __enter__(self) -> None:
        if _thread.get_ident() == _hold.thread:
            if _hold.depth:
                _hold.depth += 1
            else:
                _hold.begin()
            _hold.atomic_depth += self._is_atomic

    def __exit__(self, *_: object) -> None:
        if _thread.get_ident() == _hold.thread and _hold.depth:
            _hold.atomic_depth -= self._is_atomic
            if _hold.depth == 1:
                _hold.end()
            else:
                _hold.depth -= 1
                if _hold.is_urgent and not _hold.atomic_depth:
                    _hold.deliver()

    def __call__(self, function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def in_section(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            with self:
                return function(*args, **kwargs)

        return in_section


atomic = _Section(is_atomic=True)
patient = _Section(is_atomic=False)


def is_holding() -> bool:
    """Whether the caller is the main thread, and in a section."""
    return _hold.depth > 0 and _thread.get_ident() == _hold.thread


def replace_handler(number: int, old: object, new: Callable[[int, FrameType | None], None]) -> None:
    """While `is_holding`: if the signal's handler is `old`, it becomes `new`."""
    if _hold.handlers.get(number) is old and _signal.getsignal(number) is _hold.own:
        _hold.handlers[number] = new


def raise_afterwards(number: int) -> None:
    """While `is_holding`: has the signal's handler run at the end of the outermost section."""
    if _signal.getsignal(number) is _hold.own:
        _hold.pending.add(number)


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """`atomic` for a save, which ranks cannot make if they have stopped at different points."""
    is_interrupted = isinstance(sys.exception(), KeyboardInterrupt)
    try:
        with atomic:
            yield
    except RuntimeError as error:
        if is_interrupted:
            error.add_note(
                "This save follows a KeyboardInterrupt, which may have stopped the ranks at "
                "different points. engine.save_on_signal(save_dir, signals=[signal.SIGINT]) has "
                "them agree on one."
            )
        raise
