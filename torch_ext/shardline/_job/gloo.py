"""The network between hosts: sends and receives over private Gloo groups."""

import contextlib
import datetime
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from shardline._job.default_group import is_cut_off
from shardline._job.gloo_start import GlooGroups
from shardline._job.health.failure import Failure
from shardline._job.rendezvous import Rendezvous
from shardline._util.logging import logger

PeerPieces = list[tuple[int, memoryview]]

_DATA, _END, _RECEIPT, _UNUSED = range(4)  # Tags.
_LARGE_BYTES = 16 * 1024
_FOREVER_S = 1e9


class Network:
    """comm/collective/network.h, for torch_ext/python_network.h. Creating it is collective."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        explain: Callable[[Failure], Failure],
        lanes: Iterable[int],
        timeout_s: float,
    ) -> None:
        self._peers = [rank for rank in range(rendezvous.size) if rank != rendezvous.rank]
        self._gloo = GlooGroups(rendezvous, lanes, timeout_s)
        self._groups = self._gloo.by_lane
        self._token = [torch.zeros(1, dtype=torch.uint8, device="cpu")]
        self._abandoned: list[tuple[int, dist.Work]] = []
        self._explain = explain

    def transfer(
        self, lane: int, sends: PeerPieces, receives: PeerPieces, timeout_s: float
    ) -> int | None:
        """Returns a rank that could not be reached, if any.

        When a connection breaks, Gloo ends only the waits whose data has not begun to move. So a
        large piece is followed by a token and answered by another, and the waits begin with those.
        """
        group, token = self._groups[lane], self._token
        timeout = datetime.timedelta(seconds=min(timeout_s, _FOREVER_S))
        ends, receipts, rest = [], [], []
        peer = 0
        try:
            for peer, view in receives:
                rest.append((peer, group.recv([_tensor(view)], peer, _DATA)))
                if view.nbytes > _LARGE_BYTES:
                    ends.append((peer, group.recv(token, peer, _END)))
            for peer, view in sends:
                rest.append((peer, group.send([_tensor(view)], peer, _DATA)))
                if view.nbytes > _LARGE_BYTES:
                    rest.append((peer, group.send(token, peer, _END)))
                    receipts.append((peer, group.recv(token, peer, _RECEIPT)))
            for peer, work in ends:
                work.wait(timeout)
                rest.append((peer, group.send(token, peer, _RECEIPT)))
            for peer, work in receipts + rest:  # noqa: B007 (it names the rank below)
                work.wait(timeout)
        except RuntimeError as error:
            logger.debug("Gloo lost its rank %d: %s", peer, error)
            # Gloo disconnects a rank whose data arrives for a work that has been dropped, and
            # that rank would blame this one.
            self._abandoned += ends + receipts + rest
            return peer
        return None

    def explain(self, failure: dict[str, Any]) -> str:
        """Takes and returns a Failure, in the forms that the extension uses for messages."""
        return self._explain(Failure.from_dict(failure)).to_text_proto()

    def has_disconnected(self, rank: int) -> bool:
        return is_cut_off(next(iter(self._groups.values())), rank)

    def disconnect(self) -> None:
        """Ends all waits, here and on the other ranks, as Gloo does when a receive times out."""
        for group in self._groups.values():
            for peer in self._peers:
                with contextlib.suppress(RuntimeError):
                    group.recv(self._token, peer, _UNUSED).wait(datetime.timedelta(milliseconds=1))


def _tensor(view: memoryview) -> torch.Tensor:
    return torch.frombuffer(view, dtype=torch.uint8)
