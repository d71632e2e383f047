"""What torch.distributed expects of a process group, apart from the operations themselves."""

import datetime
import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardline._backend.call import Call, bytes_of, range_name, tensors_of
from shardline._backend.gpu_route import GpuRoute
from shardline._backend.lifetime import GroupLifetime, exits_on_exception
from shardline._backend.messages import Message
from shardline._backend.sequence import Sequencer
from shardline._backend.untraced import untraced
from shardline._backend.work import Several, Work
from shardline._job.connection import JobConnection
from shardline._job.rendezvous import Rendezvous
from shardline._util.profiling import is_profiling, named_range

NAME = "shardline"


@untraced
class Group(dist.ProcessGroup):
    """torch also takes it for its own backend, of which it asks the `supports_` attributes."""

    supports_splitting = supports_coalescing = supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, rendezvous: Rendezvous, name: str, timeout_s: float, options: Any) -> None:
        """Collective."""
        # torch's constructor that takes a store cannot make a subclass.
        super().__init__(rendezvous.rank, rendezvous.size)  # type: ignore[arg-type, call-arg]
        self._rank, self._ranks = rendezvous.rank, rendezvous.size
        self._name, self._description = name, ""
        self._lifetime = GroupLifetime(rendezvous, name, timeout_s)
        self._host = self._lifetime.host
        self._sequencer = Sequencer(self._lifetime)
        self._gpu = GpuRoute(self._lifetime, options)
        self._batch: list[dist.Work] | None = None
        self._done = Work()
        self._close = weakref.finalize(self, _close, self._lifetime, self._sequencer, self._gpu)

    @property
    def _connection(self) -> JobConnection:
        return self._lifetime.connection

    def _is_on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu

    def _submit(
        self,
        calls: Sequence[Call],
        like: Tensor,
        opts: Any,
        method: str,
        *arguments: Any,
        results: Sequence[Tensor] = (),
    ) -> dist.Work:
        """For tensors on a GPU, torch's own `method` gets the `arguments` and `opts`."""
        if not is_profiling():
            return self._start(calls, like, opts, method, arguments, results)
        with named_range(range_name(calls, queued=opts.asyncOp and self._is_on_host(like))):
            return self._start(calls, like, opts, method, arguments, results)

    def _start(
        self,
        calls: Sequence[Call],
        like: Tensor,
        opts: Any,
        method: str,
        arguments: tuple[Any, ...],
        results: Sequence[Tensor],
    ) -> dist.Work:
        self._lifetime.check()
        timeout_s = opts.timeout.total_seconds()
        if not self._is_on_host(like):
            backend_name = self._backend_for(like.device)
            for call in calls:
                self._sequencer.run(self._host.compare, call, timeout_s)
            self._gpu.open(like.device, backend_name)
            return self._note(self._gpu.launch(method, arguments, opts) or self._done)
        if not opts.asyncOp:
            for call in calls:
                self._sequencer.run(self._host.run, call, timeout_s)
            return self._done

        def run_all() -> None:
            for call in calls:
                self._host.run(call, timeout_s)

        results = results or [tensor for call in calls for tensor in tensors_of(call.receive)]
        return self._note(self._sequencer.post(run_all, results))

    def _barrier(
        self, timeout_s: float, waits: bool, label: str = "", for_all: bool = False
    ) -> dist.Work:
        self._lifetime.check()
        barrier = functools.partial(self._host.barrier, timeout_s, label, for_all)
        with named_range("barrier" if waits else "barrier, queued"):
            if not waits:
                return self._note(self._sequencer.post(barrier, ()))
            self._sequencer.run(lambda *_: barrier(), None, timeout_s)
        return self._done

    def _post(self, sends: bool, tensor: Tensor, rank: int, tag: int) -> dist.Work:
        self._lifetime.check()
        with named_range(f"{'send' if sends else 'recv'} {bytes_of(tensor)} B, queued"):
            return self._note(Message(self._lifetime, sends, tensor, rank, tag))

    def _note(self, work: dist.Work) -> dist.Work:
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _backend_for(self, device: torch.device) -> str:
        """torch has dropped the other backends of a mixed string, so this group stands in."""
        config = dist.get_backend_config(self)
        name = dict(pair.split(":") for pair in config.split(",")).get(device.type)
        if name == "gloo":
            return name
        if device.type == "cuda" and name in (NAME, "nccl") and dist.is_nccl_available():
            return "nccl"
        raise ValueError(
            f"the backend {config!r} cannot serve a tensor on {device}: beside "
            f"{NAME!r} there can be only Gloo, and NCCL for CUDA if torch is built with it"
        )

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        batch, self._batch = self._batch, None
        return Several(batch or [])

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        if timeout.total_seconds() <= 0:
            raise ValueError(f"the timeout must be positive, and is {timeout}")
        self._lifetime.connection.native.set_timeout(timeout.total_seconds())
        self._gpu.set_timeout(timeout)

    def shutdown(self) -> None:
        """Lets queued collectives finish."""
        self._close()

    def abort(self) -> None:
        if self._close.alive:
            self._lifetime.fail_here("the program aborted the process group")
            self._close()

    @property
    def _device_types(self) -> list[torch.device]:
        try:
            dist.get_backend(self)
        except ValueError:  # While torch sets the group up, it would attach hooks that need C++.
            return []
        return [torch.device(kind) for kind in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]]

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _get_sequence_number_for_group(self) -> int:
        return self._sequencer.count

    def get_group_store(self) -> dist.Store:
        return self._connection.rendezvous.store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _close(lifetime: GroupLifetime, sequencer: Sequencer, gpu: GpuRoute) -> None:
    if os.getpid() != lifetime.connection.pid:
        return
    if threading.current_thread().name.startswith(NAME):
        # The garbage collector may run on one of the very threads that closing waits for.
        threading.Thread(target=_close, args=(lifetime, sequencer, gpu), daemon=False).start()
        return
    try:
        if sequencer.interrupts_a_call():
            lifetime.interrupt()
        elif exits_on_exception() and sequencer.is_busy():
            lifetime.fail_here("the program exited on an exception")
        sequencer.drain()
    finally:
        sequencer.stop()
        try:
            gpu.close()
        finally:
            lifetime.close()
