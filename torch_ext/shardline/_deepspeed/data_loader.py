"""The loader that `initialize` makes of `training_data`. Checkpoints hold its position."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data


def check_dataset(dataset: Any) -> None:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexed or isinstance(dataset, data.IterableDataset | str):
        raise ValueError(
            f"the data must have a length and be indexable, and a {type(dataset).__name__} is not "
            "such a dataset. Give each rank a DataLoader of its own instead"
        )


class Order:
    """An epoch's samples, in the order of torch's DistributedSampler."""

    def __init__(self, length: int, shuffle: bool, share: tuple[int, int]) -> None:
        self.epoch = 0
        # Of this epoch, by all ranks.
        self.taken = 0
        self.rank, self.ranks = share
        # The batches that each rank takes in a round. An epoch is whole rounds.
        self.turns = 1
        self._length = length
        self._shuffle = shuffle

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.taken = epoch, 0

    def batches(self, size: int, drop_last: bool) -> Iterator[list[int]]:
        """What is left. Ranks take runs in turn, so a micro-batch is the same at any world size."""
        count = self.ranks * self.turns
        generator = torch.Generator().manual_seed(self.epoch)
        if self._shuffle:
            order = torch.randperm(self._length, generator=generator, device="cpu")
        else:
            order = torch.arange(self._length, device="cpu")
        for start in range(self.taken, self._length, size * count):
            # The first samples fill the last round, so that no rank runs out alone.
            share = min(size, math.ceil((self._length - start) / count))
            if share < size and drop_last:
                return
            for batch in range(self.rank, count, self.ranks):
                # Unshuffled, they stride as in DistributedSampler: scripts interleave the results.
                first, stride = (batch * share, 1) if self._shuffle else (batch, count)
                places = start + first + stride * torch.arange(share, device="cpu")
                yield order[places % len(order)].tolist()


class DeepSpeedDataLoader:
    """Each pass over it is an epoch, with an order of its own."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        collate_fn: Callable[[list[Any]], Any] | None,
        drop_last: bool,
        shuffle: bool,
        share: tuple[int, int] | None = None,
        **torch_arguments: Any,
    ) -> None:
        """`share` is which of how many shares this rank takes. By default each has its own."""
        self.dataset = dataset
        self.batch_size = batch_size
        self.collate_fn = collate_fn
        share = share or (dist.get_rank(), dist.get_world_size())
        self.data_sampler = self.sampler = Order(len(dataset), shuffle, share)
        self._drop_last = drop_last
        self._torch_arguments = torch_arguments
        self._batches: Iterator[Any] | None = None
        self._epoch_of_batches = 0
        # The positions before the latest batches.
        self._before: collections.deque[tuple[int, int]] = collections.deque(maxlen=1 << 16)
        # Whether no `step` has followed the latest batch, as after Ctrl-C. The engine clears it.
        self._awaits_step = False

    def __len__(self) -> int:
        order = self.data_sampler
        rounds = math.ceil(len(self.dataset) / (order.ranks * order.turns)) / self.batch_size
        return order.turns * (math.floor(rounds) if self._drop_last else math.ceil(rounds))

    def __iter__(self) -> Iterator[Any]:
        if self._batches is not None:  # A loop was left early.
            self._end_epoch()
        while True:
            try:
                batch = next(self)
            except StopIteration:
                return
            yield batch

    def __next__(self) -> Any:
        order = self.data_sampler
        if self._batches is None or self._epoch_of_batches != order.epoch:
            self._batches, self._epoch_of_batches = self._load(), order.epoch
        try:
            batch = next(self._batches)
        except StopIteration:
            self._end_epoch()
            raise
        self._before.append((order.epoch, order.taken))
        self._awaits_step = True
        order.taken += self.batch_size * order.ranks
        return batch

    def _load(self) -> Iterator[Any]:
        order = self.data_sampler
        # With no generator, torch would draw from the global one, and a resumed run once more.
        seed = hash((order.epoch, order.taken, order.rank)) % 2**63
        loader = data.DataLoader(
            self.dataset,
            batch_sampler=order.batches(self.batch_size, self._drop_last),
            collate_fn=self.collate_fn,
            generator=torch.Generator().manual_seed(seed),
            **self._torch_arguments,
        )
        with torch.device("cpu"):  # torch draws the workers' seed on the default device.
            return iter(loader)

    def _end_epoch(self) -> None:
        self._batches, self._awaits_step = None, False
        if self.data_sampler.epoch == self._epoch_of_batches:  # Or the user has chosen one.
            self.data_sampler.set_epoch(self._epoch_of_batches + 1)

    def _position(self, unfinished_batches: int) -> dict[str, int]:
        position = self.data_sampler.epoch, self.data_sampler.taken
        unfinished_batches += self._awaits_step
        if 0 < unfinished_batches <= len(self._before):
            position = self._before[-unfinished_batches]
        return dict(zip(("epoch", "taken"), position, strict=True))

    def _resume(self, epoch: int, taken: int) -> None:
        self.data_sampler.epoch, self.data_sampler.taken = epoch, taken
        self._batches = None
        self._before.clear()
        self._awaits_step = False


class RepeatingLoader:
    """Starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.data_iter = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        for batch in self.data_iter:
            return batch
        self.data_iter = iter(self.loader)
        return next(self.data_iter)
