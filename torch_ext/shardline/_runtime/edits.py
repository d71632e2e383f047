"""Finds out whether the ranks have changed sharded values in the same way."""

import zlib
from collections.abc import Iterable

from shardline import _native
from shardline._job.mesh import Mesh
from shardline._util.fail_together import fail_together


class Edits:
    """A log of the user's writes since the last comparison.

    Each rank applies a write to its own shard alone. If the ranks make different writes, the
    result is a mixture that none of them meant.
    """

    def __init__(self, native: _native.Engine, mesh: Mesh) -> None:
        self._native = native
        self._mesh = mesh
        self._digests: dict[str, int] = {}

    def note(self, name: str, digest: int) -> None:
        """`name` says in errors what was written, and `digest` tells this write from others."""
        self._digests[name] = digest_of(self._digests.get(name), digest)

    def forget(self, names: Iterable[str] | None = None) -> None:
        """For values that have been discarded or replaced. Without `names`, for all."""
        for name in list(self._digests) if names is None else names:
            self._digests.pop(name, None)

    def summary(self) -> int:
        """It is the same on ranks that have made the same writes, in any order of the names."""
        return sum(digest_of(*entry) for entry in self._digests.items())

    def compare(self, summaries: list[int]) -> None:
        """Takes every rank's summary. If they differ, it is collective and raises on all ranks."""
        if len(set(summaries)) == 1:
            self._digests.clear()
            return
        names = {digest_of(name): name for name in self._digests}
        own = [number for key, name in names.items() for number in (key, self._digests[name])]
        length = max(self._native.exchange([len(own)], "the list of writes"))
        numbers = self._native.exchange(own + [-1] * (length - len(own)), "the check of writes")
        rank = next(rank for rank, summary in enumerate(summaries) if summary != summaries[0])
        first, other = (
            set(zip(row[::2], row[1::2], strict=True))
            for row in (numbers[:length], numbers[rank * length : (rank + 1) * length])
        )
        differing = {key for key, _ in first ^ other}
        with fail_together(self._native, "the check of writes"):
            if name := next((name for key, name in names.items() if key in differing), None):
                raise RuntimeError(
                    f"{name} was written differently on {self._mesh.name([rank])} and on "
                    f"{self._mesh.name([0])}. Make the same writes on every rank, with the "
                    "same random seed if they use one"
                )


def digest_of(*values: object) -> int:
    """For values whose text is the same on all ranks."""
    return zlib.crc32(repr(values).encode())
