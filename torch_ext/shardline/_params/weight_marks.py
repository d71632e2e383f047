"""Tells whether the script has written a weight since some moment at which no update followed."""

from shardline._params.handle import ParamHandle
from shardline._util.checksum import checksums


class WeightMarks:
    def __init__(self, handles: list[ParamHandle]) -> None:
        self._handles = handles
        self._marks = self._take()

    def _take(self) -> list[int]:
        """torch's versions would not do, since a write through `.data` changes none."""
        sums = iter(checksums(handle.local for handle in self._handles if not handle.sharded))
        return [h.pending.counts[h.index] if h.sharded else next(sums) for h in self._handles]

    def first_written(self) -> ParamHandle | None:
        pairs = zip(self._handles, self._marks, self._take(), strict=True)
        return next((handle for handle, before, now in pairs if before != now), None)
