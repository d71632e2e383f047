"""Hands collectives on GPU tensors to torch's NCCL backend, and ends them if a rank is lost."""

import collections
import datetime
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from shardline._comm.session import Session
from shardline._logging import logger

# torch's own watchdog kills the process, so it must come second.
_WATCHDOG_MARGIN = datetime.timedelta(seconds=60)
# For a collective to finish that a departed rank has done its part of.
_LAST_CALL_S = 1.0


class GpuRoute:
    """The ranks have compared a call before it comes here, so NCCL never sees a mismatch."""

    def __init__(self, session: Session, options: Any) -> None:
        """`options` are None or NCCL's."""
        self._session = session
        self._options = options
        self._group: Any = None
        self._lock = threading.Lock()
        self._unfinished: collections.deque[dist.Work] = collections.deque()
        self._progress_at = self._all_here_at = 0.0
        self._aborted = False

    def open(self, device: torch.device, backend_name: str) -> None:
        """Collective the first time."""
        if self._group is None:
            meeting = self._session.link.meeting
            timeout = datetime.timedelta(seconds=self._session.connection.timeout())
            store = dist.PrefixStore("gpu", meeting.store)
            self._group = open_group(
                backend_name, device, store, meeting.rank, meeting.job_ranks,
                timeout + _WATCHDOG_MARGIN, self._options,
            )  # fmt: skip
            if monitor := self._session.link.monitor:
                monitor.chore = self._watch

    def launch(self, method: str, arguments: tuple[Any, ...], opts: Any) -> dist.Work:
        """Always as an asynchronous call, since only that gives a handle to watch."""
        waits, opts.asyncOp = not opts.asyncOp, True
        try:
            work: dist.Work = getattr(self._group, method)(*arguments, opts)
        except Exception as error:  # The other ranks have launched theirs.
            raise self._session.fail(self._session.own(f"raised {error!r}")) from error
        finally:
            opts.asyncOp = not waits
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._session.link.monitor and not capturing:
            with self._lock:
                self._forget_finished()
                self._unfinished.append(work)
        if waits:
            work.wait()
        return work

    def synchronize(self, device_ids: list[int]) -> None:
        """As NCCL's barrier does: the GPU's work so far comes before the barrier too."""
        if torch.cuda.is_initialized() and (device_ids or self._group is not None):
            with self._lock:
                unfinished = list(self._unfinished)
            for work in unfinished:
                work.wait()
            for index in device_ids or [torch.cuda.current_device()]:
                torch.cuda.current_stream(index).synchronize()

    def close(self) -> None:
        if self._group is None:
            return
        while self._session.link.monitor and self._unfinished and not self._aborted:
            time.sleep(0.01)  # Until the monitor has seen them finish, or has aborted them.
        if self._session.connection.failed():
            self._abort()
        else:
            self._group.shutdown()

    def _forget_finished(self) -> None:
        if not self._unfinished:
            self._progress_at = self._all_here_at = time.monotonic()
        while self._unfinished and self._unfinished[0].is_completed():
            self._unfinished.popleft()
            self._progress_at = self._all_here_at = time.monotonic()

    def _watch(self) -> None:
        """On the monitor's thread."""
        session = self._session
        try:
            with self._lock:
                self._forget_finished()
                if not self._unfinished or self._aborted:
                    return
            cause = self._trouble()
        except RuntimeError as error:
            cause = session.own(f"raised {error!r}")
        if cause:
            logger.error("aborting NCCL, so its last results are wrong: %s", session.fail(cause))
            self._abort()

    def _trouble(self) -> str:
        link, now = self._session.link, time.monotonic()
        waiting, timeout_s = self._session.own("waited"), link.connection.timeout()
        if now - self._progress_at <= _LAST_CALL_S:
            return ""
        if link.connection.failed():
            return f"{waiting} for NCCL in a group that had failed"
        if departed := link.departed(range(link.meeting.size)):
            if now - self._all_here_at > _LAST_CALL_S:
                return f"{link.meeting.name(departed)} exited while {waiting} for NCCL"
        else:
            self._all_here_at = now
        if now - self._progress_at > timeout_s:
            return (
                f"{waiting} {timeout_s:g} s for NCCL: every rank has called it, so a GPU or a "
                "link has stalled"
            )
        return ""

    def _abort(self) -> None:
        if not self._aborted:
            self._aborted = True
            self._group.abort()


def open_group(
    backend_name: str,
    device: torch.device,
    store: dist.Store,
    rank: int,
    job_ranks: list[int],
    timeout: datetime.timedelta,
    options: Any,
) -> dist.ProcessGroup:
    """One of torch's own groups, with the backend that the user named for the device."""
    size = len(job_ranks)
    backend: Any
    if backend_name == "gloo":
        kind = dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    else:
        kind = dist.ProcessGroup.BackendType.NCCL
        options = options or dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        options.global_ranks_in_group = job_ranks
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    return group
