"""Hands collectives on GPU tensors to torch's NCCL backend.

The ranks have compared a call before it comes here, so NCCL never sees a mismatch. While the group
is open nothing here aborts NCCL, because the program would go on with garbage: a rank that is lost
inside a collective is reported by the next one, or else torch's watchdog ends the process.
"""

import concurrent.futures
import datetime
import threading
from typing import Any

import torch
import torch.distributed as dist

from shardline import _native
from shardline._backend.host import is_plain, write_back
from shardline._backend.lifetime import GroupLifetime
from shardline._job.health.failure import Failure, Kind, RankState
from shardline._job.health.reports import TICK_S
from shardline._job.rendezvous import Rendezvous
from shardline._util.logging import logger


class GpuRoute:
    def __init__(self, lifetime: GroupLifetime, options: Any) -> None:
        """`options` are None or NCCL's."""
        self._lifetime = lifetime
        self._options = options
        self._group: Any = None
        self._dead: list[int] = []

    def open(self, device: torch.device, backend_name: str) -> None:
        """Collective the first time. NCCL's start has no deadline, so it gets a thread."""
        if self._group is not None:
            return
        lifetime, connection = self._lifetime, self._lifetime.connection
        timeout_s = connection.native.timeout()
        opened: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def start() -> None:
            timeout = datetime.timedelta(seconds=timeout_s)
            try:
                group = open_group(
                    backend_name, device, connection.rendezvous, timeout, self._options
                )
                opened.set_result(group)
            except Exception as error:
                opened.set_exception(error)

        threading.Thread(target=start, name="shardline NCCL", daemon=True).start()
        waiter, waited_s = RankState(lifetime.job_rank, "the start of NCCL"), 0.0
        while concurrent.futures.wait([opened], TICK_S).not_done:
            waited_s += TICK_S
            if departed := connection.departed(range(connection.rendezvous.size)):
                ranks = [RankState(connection.rendezvous.job_ranks[rank]) for rank in departed]
                raise lifetime.fail(Failure(Kind.EXIT, ranks, waiter))
            if connection.native.failed() or waited_s >= timeout_s:
                raise lifetime.fail(Failure(Kind.DEVICE_TIMEOUT, [], waiter, waited_s))
        if error := opened.exception():
            raise lifetime.fail_here(f"NCCL could not start: {error}") from error
        self._group = opened.result()
        connection.health.on_tick = self._report_deaths

    def launch(self, method: str, arguments: tuple[Any, ...], opts: Any) -> dist.Work | None:
        """The first of the `arguments` has the results. NCCL gets copies of tensors with gaps."""
        results: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            given = [_plain(arguments[0], results), *(_plain(a, []) for a in arguments[1:])]
            work: dist.Work | None = getattr(self._group, method)(*given, opts)
            if method == "broadcast" and opts.rootRank == self._group.rank():
                return work
            if results and work is not None:
                work.wait()  # With NCCL it is the stream that waits, and not the host.
            for tensor, copy in results:
                write_back(tensor, copy)
        except Exception as error:  # The other ranks have launched theirs.
            raise self._lifetime.fail(error) from error
        return work

    def synchronize(self, device_ids: list[int]) -> None:
        """As NCCL's barrier does: the current stream's work comes before the barrier too."""
        if torch.cuda.is_initialized() and (device_ids or self._group is not None):
            for index in device_ids or [torch.cuda.current_device()]:
                torch.cuda.current_stream(index).synchronize()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        if self._group is not None:
            self._group.set_timeout(timeout)

    def close(self) -> None:
        if self._group is None:
            return
        if self._lifetime.connection.native.failed():
            self._group.abort()
        else:
            self._group.shutdown()

    def _report_deaths(self) -> None:
        """On the health service's thread. A program that waits for its GPU cannot be told."""
        if (dead := self._lifetime.connection.native.dead()) != self._dead:
            self._dead = dead
            logger.error(
                "%s exited without closing its process group. If NCCL is waiting for it, "
                "torch ends this process at the deadline",
                _native.name_ranks(dead),
            )


def _plain(value: Any, copies: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
    """Replaces the tensors whose values do not lie in order, and notes each with its copy."""
    if isinstance(value, list):
        return [_plain(item, copies) for item in value]
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or is_plain(value):
        return value
    copy = torch.empty(value.shape, dtype=value.dtype, device=value.device)
    write_back(copy, value)
    copies.append((value, copy))
    return copy


def open_group(
    backend_name: str,
    device: torch.device,
    rendezvous: Rendezvous,
    timeout: datetime.timedelta,
    options: Any,
) -> dist.ProcessGroup:
    """One of torch's own groups, connected, with the backend that the user named for the device."""
    place = (dist.PrefixStore("gpu", rendezvous.store), rendezvous.rank, rendezvous.size)
    group = dist.ProcessGroup(*place)
    backend: Any
    if backend_name == "gloo":
        kind = dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(*place, timeout)
    else:
        kind = dist.ProcessGroup.BackendType.NCCL
        torch.cuda.set_device(device)  # For this thread.
        group.bound_device_id = device
        nccl: Any = dist.ProcessGroupNCCL
        options = options or nccl.Options()
        options._timeout = timeout
        options.global_ranks_in_group = rendezvous.job_ranks
        # The class that newer versions of torch have under this name takes the device at once.
        backend = nccl(*place, options, *[device] * (nccl.__name__ != "ProcessGroupNCCL"))
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    if backend_name != "gloo":
        backend.eager_connect_single_device(device)
    return group
