"""Decides after which updates a snapshot is taken. All ranks decide alike."""

import math
import time
from collections.abc import Callable
from typing import Literal

AUTO_SHARE = 0.03  # Of the time.

# Collective. Gives all ranks' numbers, one rank's after the other's.
Exchange = Callable[[list[int]], list[int]]


class Schedule:
    """The first update of a process is always due, since a new host has no copy of anything."""

    def __init__(
        self, every_steps: int | Literal["auto"], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._every = every_steps
        self._clock = clock
        self._updates = 0  # Since the last snapshot.
        self._next_look = 1
        self._last: float | None = None

    def is_due(self, steps: int, cost_s: Callable[[], float], exchange: Exchange) -> bool:
        """After each update. `cost_s` gives all the time that the last snapshot took.

        With "auto" that counts in full, as if none of it had been hidden behind training. The ranks
        compare their clocks only when they expect the next to be due.
        """
        self._updates += 1
        if self._last is None:
            return True
        if self._every != "auto":
            return steps % self._every == 0
        if self._updates < self._next_look:
            return False
        micros = exchange([int(cost_s() * 1e6), int((self._clock() - self._last) * 1e6)])
        needed, elapsed = max(micros[::2]) / AUTO_SHARE, max(min(micros[1::2]), 1)
        # Steps may become slower, so it looks again before twice as many have passed.
        self._next_look = min(math.ceil(self._updates * needed / elapsed), 2 * self._updates)
        return elapsed >= needed

    def hurry(self) -> None:
        """Makes the next update due."""
        self._last = None

    def begin_snapshot(self) -> None:
        self._last, self._updates, self._next_look = self._clock(), 0, 1
