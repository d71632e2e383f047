"""Ends the engine of a closed session, with its threads and connections, once nothing needs it."""

import gc
import sys
import weakref
from collections.abc import Iterable
from typing import Any

from shardline._params.base_handle import registered
from shardline._params.handle import ParamHandle, find_handle
from shardline._runtime.runtime import Runtime

_ATTRIBUTE = "_shardline_retired"


def retire(runtime: Runtime, handles: list[ParamHandle], *holders: object) -> None:
    """Only sharded weights still need the engine. `holders` are the model and its optimizer."""
    runtime.stop_points.close()
    for handle in handles:
        if not handle.sharded:
            handle.unregister()
    if not any(handle.sharded for handle in handles):
        runtime.close()
        return
    collector = _Collector(runtime)
    for holder in (holder for holder in holders if holder is not None):
        # As the last attribute, it is dropped after those that lead to the parameters.
        vars(holder).pop(_ATTRIBUTE, None)
        vars(holder)[_ATTRIBUTE] = collector


def earlier_runtimes(params: Iterable[object]) -> list[weakref.ref[Runtime]]:
    """Those of the closed sessions that still have any of these weights."""
    handles = (find_handle(id(param)) for param in params)
    return list(dict.fromkeys(weakref.ref(handle.runtime) for handle in handles if handle))


def close_emptied(runtimes: list[weakref.ref[Runtime]]) -> None:
    """Collective. Ends those whose weights have all moved to another engine, or been dropped.

    The ranks of a host end NCCL's communicators together, so it cannot wait for each one's garbage
    collector.
    """
    if any(_is_in_use(reference()) for reference in runtimes):
        gc.collect()  # Nothing else frees a sharded weight that the model has replaced.
    for reference in runtimes:
        if (runtime := reference()) and not _is_in_use(runtime):
            runtime.close()


def _is_in_use(runtime: Runtime | None) -> bool:
    return any(isinstance(one, ParamHandle) and one.runtime is runtime for one in registered())


class _Collector:
    """Runs the garbage collector when it is dropped, unless the engine has gone already.

    A sharded parameter and its handle refer to each other, so only a collection frees them, and
    Python may not run a full one for a long time. Neither reference can be weak: the parameter
    needs its values, and torch refuses to convert a parameter that has a weak reference.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = weakref.ref(runtime)
        self._is_exiting = sys.is_finalizing  # The module's names may be gone by then.

    def __del__(self) -> None:
        if not self._is_exiting() and self._runtime() is not None:
            gc.collect()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model is not sharded, and may be loaded where Shardline is not."""
        return tuple, ()
