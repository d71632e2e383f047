"""The engine's channels over torch's Gloo groups."""

import contextlib
import datetime
import threading
import time
from typing import Any

import torch
import torch.distributed as dist

from shardline import _native
from shardline._logging import logger
from shardline._meeting import Meeting
from shardline._native import Collective

_DATA_TAG, _UNUSED_TAG = 0, 1
_ROLL_CALL_S = 2.0


def connect(meeting: Meeting, timeout_s: float) -> _native.Channels:
    """Collective. The groups are the engine's own, so the user's collectives never mix with it."""
    network = _Network(meeting, timeout_s)
    gather, reduce, control = (_Channel(network, group) for group in network.groups)
    return _native.Channels.over_python(gather, reduce, control)


class _Network:
    """Three Gloo groups that fail together."""

    def __init__(self, meeting: Meeting, timeout_s: float) -> None:
        self.meeting = meeting
        self.timeout_s = timeout_s
        self.groups: list[Any] = [
            dist.ProcessGroupGloo(
                dist.PrefixStore(name, meeting.store),
                meeting.rank,
                meeting.size,
                datetime.timedelta(seconds=timeout_s),
            )
            for name in ("gather", "reduce", "control")
        ]
        self._lock = threading.Lock()
        self._failure = ""

    def abort(self) -> None:
        self._failure = self._failure or f"rank {self.meeting.rank} closed its engine"
        self._disconnect()

    def _disconnect(self) -> None:
        """Ends all waits, here and on the other ranks: Gloo hangs up when a receive times out."""
        for group in self.groups:
            for peer in range(self.meeting.size):
                if peer != self.meeting.rank:
                    with contextlib.suppress(RuntimeError):
                        work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                        work.wait(datetime.timedelta(milliseconds=1))

    def explain(self, label: str, waited_s: float) -> str:
        """Gloo's errors name addresses at best, so take a roll call of the ranks that noticed."""
        with self._lock:
            if not self._failure:
                self._disconnect()
                self._failure = self._roll_call(label, waited_s >= self.timeout_s)
            return self._failure

    def _roll_call(self, label: str, timed_out: bool) -> str:
        try:
            self.meeting.post("failure", [label, timed_out])
            answers = self.meeting.collect("failure", _ROLL_CALL_S)
        except RuntimeError:
            return f"rank 0 exited, or the launcher that hosts the store did, during {label}"
        late = any(timed_out for _, timed_out in answers.values())
        fate = (
            f"did not arrive within {self.timeout_s:g} s"
            if late
            else "exited or lost its connection"
        )
        lines = [f"rank {rank} {fate}" for rank in range(self.meeting.size) if rank not in answers]
        lines += [f"rank {rank} was waiting in {where}" for rank, (where, _) in answers.items()]
        return "; ".join(lines[:16])


class _Channel:
    """comm/channel.h, for torch_ext/python_channel.h."""

    def __init__(self, network: _Network, group: Any) -> None:
        self.rank = network.meeting.rank
        self.size = network.meeting.size
        self._network = network
        self._group = group

    def abort(self) -> None:
        self._network.abort()

    def run(
        self,
        kind: Collective,
        label: str,
        send: memoryview | None,
        receive: memoryview | None,
        root: int,
        average: bool,
    ) -> None:
        sums = kind in (Collective.REDUCE_SCATTER, Collective.ALL_REDUCE)
        dtype = torch.float32 if sums else torch.uint8
        source, target = (
            torch.frombuffer(view, dtype=dtype)
            if view
            else torch.empty(0, dtype=dtype, device="cpu")
            for view in (send, receive)
        )
        start = time.monotonic()
        try:
            for work in self._start(kind, source, target, root):
                work.wait()
        except RuntimeError as error:
            logger.debug("Gloo failed in %s: %s", label, error)
            raise RuntimeError(self._network.explain(label, time.monotonic() - start)) from None
        if average:
            target.div_(self.size)

    def _start(
        self, kind: Collective, source: torch.Tensor, target: torch.Tensor, root: int
    ) -> list[dist.Work]:
        if kind == Collective.ALL_GATHER:
            return self._swap([source] * self.size, target)
        if kind == Collective.ALL_TO_ALL:
            return self._swap(list(source.chunk(self.size)), target)
        if kind == Collective.BROADCAST:
            return [self._group.broadcast(target, root)]
        if kind == Collective.ALL_REDUCE:
            return [self._group.allreduce(target)]
        if kind == Collective.REDUCE_SCATTER:
            return [self._group.reduce_scatter(target, list(source.chunk(self.size)))]
        return [self._group.barrier()]

    def _swap(self, pieces: list[torch.Tensor], target: torch.Tensor) -> list[dist.Work]:
        """Point to point, because Gloo's own all-gather copies through a temporary."""
        places = target.chunk(self.size)
        peers = [(self.rank + distance) % self.size for distance in range(1, self.size)]
        works = [self._group.recv([places[peer]], peer, _DATA_TAG) for peer in peers]
        works += [self._group.send([pieces[peer]], peer, _DATA_TAG) for peer in peers]
        if places[self.rank].data_ptr() != pieces[self.rank].data_ptr():
            places[self.rank].copy_(pieces[self.rank])
        return works
