"""Keeps torch's threads from aborting a process that exits just after a collective.

A Gloo worker takes the GIL to drop the tensors of a collective that has already returned. If it
is still waiting for the GIL when the interpreter shuts down, Python unwinds it through a
destructor, and the process aborts. Destroying the group instead could wait for another rank.
"""

import contextlib
import threading
import time
import weakref
from pathlib import Path

_QUIET_S = 0.01
_DEADLINE_S = 1.0


def install() -> None:
    # Finalizers run newest first, so this follows those that close engines and groups.
    weakref.finalize(install, _let_native_threads_settle)


def _let_native_threads_settle() -> None:
    """Waits until they all sleep through a moment in which the GIL is free."""
    deadline = time.monotonic() + _DEADLINE_S
    before = _native_threads()
    while before and time.monotonic() < deadline:
        time.sleep(_QUIET_S)
        now = _native_threads()
        if now == before and not any("(running)" in status for status in now.values()):
            return
        before = now


def _native_threads() -> dict[int, str]:
    """Each one's state and counts of context switches. Not every torch names Gloo's threads."""
    pythons = {thread.native_id for thread in threading.enumerate() if not _is_foreign(thread)}
    pythons.add(threading.get_native_id())  # After a fork, the list has the parent's.
    threads = {}
    for task in Path("/proc/self/task").glob("*"):
        if int(task.name) not in pythons:
            with contextlib.suppress(OSError):  # It has ended.
                lines = (task / "status").read_text(errors="replace").splitlines()
                threads[int(task.name)] = " ".join(
                    line for line in lines if line.startswith("State:") or "ctxt_switches" in line
                )
    return threads


def _is_foreign(thread: threading.Thread) -> bool:
    """Python lists a native thread, too, once a callback on it has asked for its name."""
    return type(thread).__name__ == "_DummyThread"
