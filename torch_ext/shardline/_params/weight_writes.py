"""What an engine's handles note about the user's access to weights, for the write guard."""

import collections
import weakref
from collections.abc import Callable, Iterable

import torch

from shardline._params.weight_aliases import Alias, unshared
from shardline._util.checksum import checksum


class Block:
    """A sharded weight's whole values, from the outermost GatheredParameters around it.

    Views that are made in the block refer to this. So after it they need no other rank, until the
    weight changes.
    """

    def __init__(self, whole: torch.Tensor, on_lost_write: Callable[[], None]) -> None:
        # None once the weight has changed.
        self.whole: torch.Tensor | None = whole
        self.written = False
        self._before: int | None = None
        self._on_lost_write = on_lost_write

    def watch(self) -> None:
        """Comes before anything that may write the values, which only a comparison can tell."""
        if self._before is None and self.whole is not None:
            self._before = checksum(self.whole)

    def has_changed(self) -> bool:
        """Since `watch`, which this ends."""
        before, self._before = self._before, None
        return before is not None and self.whole is not None and checksum(self.whole) != before

    def expire(self) -> None:
        if self.has_changed():
            self._on_lost_write()
        self.whole = None

    __del__ = expire


class PendingWrites:
    """By the parameters' indices. A step that only trains leaves no write here."""

    def __init__(self) -> None:
        # For sharded weights, a digest of the results of all writes that ranks have yet to compare.
        self.digests: dict[int, int] = {}
        # How often each sharded weight has ever been written.
        self.counts: collections.Counter[int] = collections.Counter()
        # Whole weights that are likely to have been written, and those whose memory the script has
        # taken in a form whose writes torch does not count.
        self.suspects: set[int] = set()
        self.exposed: set[int] = set()
        # Sharded weights whose memory from a GatheredParameters was written after its end.
        self.lost: set[int] = set()
        self.aliases: dict[int, Alias] = {}
        # How many times weights are inside a GatheredParameters.
        self.in_blocks = 0
        # The weights whose decoded values a write could bring back, since the forward pass began.
        # For each, whether an operator has made of them what could be a weight.
        self.decoded_reads: dict[int, bool] = {}
        self._blocks: dict[int, weakref.WeakSet[Block]] = {}
        self._next_pruning = 0

    def note(self, index: int, whole: torch.Tensor) -> None:
        # Earlier results count too: shards that were cut from different values look alike later.
        self.digests[index] = hash((self.digests.get(index, 0), checksum(whole)))

    def add_alias(self, index: int, alias: Alias) -> None:
        if len(self.aliases) >= self._next_pruning:  # Or a loop would keep a whole model's values.
            self.drop_aliases(unshared({i: a.tensor for i, a in self.aliases.items()}))
            self._next_pruning = 2 * len(self.aliases)
        self.aliases[index] = alias

    def drop_aliases(self, indices: Iterable[int]) -> None:
        """Of those that the user can no longer reach, the ones whose values the engine has."""
        for index in indices:
            if not self.aliases[index].has_changed():
                del self.aliases[index]
        self._next_pruning = min(self._next_pruning, 2 * len(self.aliases))

    def keep(self, index: int, block: Block) -> None:
        """For a block that has ended."""
        self._blocks.setdefault(index, weakref.WeakSet()).add(block)

    def expire_blocks(self, indices: Iterable[int] | None = None) -> None:
        for index in list(self._blocks) if indices is None else indices:
            for block in list(self._blocks.pop(index, ())):
                block.expire()

    def find_lost_writes(self) -> None:
        for index, blocks in self._blocks.items():
            for block in blocks:
                if block.has_changed():
                    self.lost.add(index)
