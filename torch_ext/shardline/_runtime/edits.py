"""Finds out whether the ranks have changed sharded values in the same way."""

import zlib
from collections.abc import Iterable

from shardline import _native
from shardline._job.mesh import Mesh
from shardline._util.fail_together import fail_together

_Pieces = tuple[int, ...] | None


class Edits:
    """A log of the user's writes since the last comparison.

    Each rank applies a write to its own shard alone. If the ranks make different writes, the
    result is a mixture that none of them meant.
    """

    def __init__(self, native: _native.Engine, mesh: Mesh) -> None:
        self._native = native
        self._mesh = mesh
        self._digests: dict[tuple[str, _Pieces], int] = {}

    def note(self, name: str, digest: int, pieces: _Pieces = None) -> None:
        """`name` says in errors what was written, and `digest` tells this write from others.

        With an expert's `pieces`, all ranks must write, but only those of one piece the same.
        """
        for key, value in {(name, None): 0, (name, pieces): digest}.items():
            self._digests[key] = digest_of(self._digests.get(key), value)

    def forget(self, names: Iterable[str] | None = None) -> None:
        """For values that have been discarded or replaced. Without `names`, for all."""
        gone = None if names is None else set(names)
        for key in [key for key in self._digests if gone is None or key[0] in gone]:
            del self._digests[key]

    def summary(self) -> int:
        """It is the same on ranks that have made the same writes, in any order of the names."""
        return sum(digest_of(_number(*key), value) for key, value in self._digests.items())

    def compare(self, summaries: list[int]) -> None:
        """Takes every rank's summary. If they differ, it is collective and may raise on all."""
        if len(set(summaries)) > 1:
            self._compare_each()
        self._digests.clear()

    def _compare_each(self) -> None:
        keys = {_number(*key): key for key in self._digests}
        own = [value for number, key in keys.items() for value in (number, self._digests[key])]
        length = max(self._native.exchange([len(own)], "the list of writes"))
        values = self._native.exchange(own + [-1] * (length - len(own)), "the check of writes")
        rows = (values[start : start + length] for start in range(0, len(values), length))
        logs = [dict(zip(row[::2], row[1::2], strict=True)) for row in rows]
        with fail_together(self._native, "the check of writes"):
            for rank, log in enumerate(logs):
                for number, (name, pieces) in keys.items():
                    first = pieces.index(pieces[rank]) if pieces else 0
                    if log.get(number) != logs[first].get(number):
                        raise RuntimeError(
                            f"{name} was written differently on {self._mesh.name([rank])} and on "
                            f"{self._mesh.name([first])}. Make the same writes on every rank, "
                            "with the same random seed if they use one"
                        )


def _number(name: str, pieces: _Pieces) -> int:
    return digest_of(name, pieces is None)


def digest_of(*values: object) -> int:
    """For values whose text is the same on all ranks."""
    return zlib.crc32(repr(values).encode())
