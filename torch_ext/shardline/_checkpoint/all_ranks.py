"""Collectives among all ranks of an engine's mesh. The engine's own stay within one part."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardline._checkpoint import document
from shardline._checkpoint.open_checkpoint import as_array
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import to_capsule
from shardline._util.checksum import checksum
from shardline._util.fail_together import fail_together

_CHUNK_BYTES = 1 << 22


class AllRanks:
    """They have the mesh's numbers. `label` says in errors what the calls are for."""

    def __init__(self, runtime: Runtime, label: str) -> None:
        self.mesh = runtime.mesh
        self.rank, self.is_first = self.mesh.rank, self.mesh.rank == 0
        self.stage_firsts = range(0, self.mesh.size, self.mesh.size // self.mesh.stages)
        self._native, self._label = runtime.native, label

    @contextlib.contextmanager
    def together(self, label: str | None = None) -> Iterator[None]:
        """If the block fails on one rank, all raise.

        A part agrees first, so that a rank which leaves a collective of the block out is noticed.
        """
        label = label or self._label
        # An ExitStack would leave the error in a cycle, which keeps a failed engine alive.
        all_parts = fail_together(self._native, label, all_parts=True)
        with (
            all_parts if self.mesh.parts > 1 else contextlib.nullcontext(),
            fail_together(self._native, label),
        ):
            yield

    def exchange(self, own: list[int], label: str | None = None) -> list[int]:
        """All ranks' lists, which have one length, one after the other."""
        return self._native.exchange_all(own, label or self._label)

    def any(self, own: bool) -> bool:
        """Whether it holds in any part. It is the same on the ranks of one."""
        return own if self.mesh.parts == 1 else any(self.exchange([own]))

    def send(self, root: int, nbytes: int, tensor: torch.Tensor | None) -> None:
        """Copies the root's contiguous tensor into those of the other ranks that give one."""
        raw = None if tensor is None else tensor.view(-1).view(torch.uint8)
        staging = torch.empty(min(nbytes, _CHUNK_BYTES), dtype=torch.uint8, device="cpu")
        for begin in range(0, nbytes, _CHUNK_BYTES):
            chunk = staging[: nbytes - begin]
            if raw is not None and self.rank == root:
                chunk.copy_(raw[begin : begin + len(chunk)])
            self._native.broadcast_all(to_capsule(chunk), root, self._label)
            if raw is not None and self.rank != root:
                raw[begin : begin + len(chunk)] = chunk

    def distinct(self, own: Any, among: Iterable[int] | None = None) -> dict[int, Any]:
        """Each different value that the ranks have, by the first one that has it.

        A value is whatever a document can hold.
        """
        ranks = range(self.mesh.size) if among is None else list(among)
        with self.together():
            text = as_array(own if self.rank in ranks else None)
        facts = self.exchange([checksum(text), len(text)])
        firsts: dict[int, int] = {}
        for rank in ranks:
            firsts.setdefault(facts[2 * rank], rank)
        values = {}
        for rank in firsts.values():
            size = facts[2 * rank + 1]
            theirs = text if rank == self.rank else text.new_empty(size)
            self.send(rank, size, theirs)
            values[rank] = document.loads(document.bytes_of(theirs))
        return values

    def of_stages(self, own: Any) -> list[Any]:
        """The value of each pipeline stage's first rank."""
        if self.mesh.stages == 1:
            return [own]
        return [value for _, value in self.distinct((self.rank, own), self.stage_firsts).values()]
