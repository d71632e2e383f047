"""Tells the planner how high a GPU's memory has been between two of its looks."""

from collections.abc import Callable, Mapping


class PeakGauge:
    """Torch keeps only one peak, which is the user's to reset.

    If that has changed since the last look, it is the answer. Otherwise the memory has been no
    higher than that peak, nor than at the last look plus all that was allocated since.
    """

    def __init__(self, counters: Callable[[], Mapping[str, int]]) -> None:
        """`counters` gives the allocator's bytes: "current", "peak", and "allocated" in all."""
        self._counters = counters
        self._last = counters()

    def __call__(self, peak: bool) -> int:
        """The bytes that are allocated now, or with `peak` a bound on them since the last call."""
        last, now = self._last, self._counters()
        self._last = now
        if not peak:
            return now["current"]
        if now["peak"] != last["peak"]:
            return now["peak"]
        most = last["current"] + now["allocated"] - last["allocated"]
        return max(now["current"], min(now["peak"], most))
