"""torch's handles for operations that are under way."""

import datetime
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline._backend.untraced import untraced
from shardline._util.profiling import named_range

_of_joins: weakref.WeakKeyDictionary[torch.nn.Module, dist.Work] = weakref.WeakKeyDictionary()


@untraced
class Work(dist.Work):
    """A finished operation, and the base of the others."""

    def __init__(
        self,
        results: Sequence[Tensor] = (),
        spawn: Callable[[Callable[[], None]], None] | None = None,
    ) -> None:
        """`spawn` runs a function on a thread of its own."""
        super().__init__()
        self._results = results
        self._spawn = spawn
        self._future: torch.futures.Future[Any] | None = None

    def _finish(self, limit_s: float) -> bool:
        """Returns whether the operation has ended within the limit, or raises its error."""
        return True

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """If the timeout expires, the operation goes on, and can be waited for again."""
        if self._spawn is None:  # It had finished when it was made.
            return True
        limit_s = timeout.total_seconds() if timeout else 0
        with named_range("wait"):
            ended = self._finish(limit_s if limit_s > 0 else math.inf)
        if not ended:
            raise dist.DistBackendError(
                f"the wait timed out after {limit_s:g} s; the operation goes on"
            )
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.exception() is not None or self._finish(0)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Any:
        try:
            self._finish(0)
        except (RuntimeError, ValueError) as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        self.wait()
        return list(self._results)

    def get_future(self) -> torch.futures.Future[Any]:
        if self._future is None:
            source: torch.futures.Future[Any] = torch.futures.Future()
            # C++ callers, such as DDP, see an error only if a callback has raised it.
            self._future = source.then(lambda done: done.value())

            def complete() -> None:
                try:
                    results = self.result()
                except Exception as error:
                    source.set_exception(error)
                else:
                    source.set_result(results)

            # Callbacks may wait for further collectives, so each future gets its own thread.
            if self._spawn and not self.is_completed():
                self._spawn(complete)
            else:
                complete()
        return self._future


@untraced
class Several(Work):
    """Ends when all its parts have."""

    def __init__(self, parts: list[dist.Work]) -> None:
        super().__init__()
        self._parts = parts

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return all(part.wait(timeout or datetime.timedelta(0)) for part in self._parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self._parts)

    def exception(self) -> Any:
        return next(filter(None, (part.exception() for part in self._parts)), None)

    def result(self) -> list[Tensor]:
        self.wait()
        return [tensor for part in self._parts for tensor in part.result()]

    def get_future(self) -> torch.futures.Future[Any]:
        joined = torch.futures.collect_all([part.get_future() for part in self._parts])
        return joined.then(lambda done: [t for part in done.value() for t in part.value()])


def keep_for_join(work: dist.Work) -> None:
    """Keeps `work` alive if it counts the ranks for torch's `Join`, until the next that does.

    DDP gives that work to its reducer in C++, and drops the Python object. The reducer would be
    left with a bare base class, which never ends. torch's other users of works keep the object.
    """
    join = sys.modules.get("torch.distributed.algorithms.join")
    frame: FrameType | None = sys._getframe(1)
    while join and frame:
        if frame.f_code is join.Join.notify_join_context.__code__:
            if isinstance(joinable := frame.f_locals["joinable"], torch.nn.Module):
                _of_joins[joinable] = work
            return
        frame = frame.f_back
