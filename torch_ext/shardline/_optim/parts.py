"""Divides an optimizer's own step: among the ranks, and into batches that bound its memory."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

_K = TypeVar("_K")

# What a rank updates at a time, unless one parameter has more. It takes 64 MiB for each array.
BATCH_ELEMENTS = 1 << 24


@dataclasses.dataclass
class Part:
    """What this rank's optimizer has of one parameter."""

    cut: bool  # Whether that is its shard, flat. Otherwise it is all or nothing.
    first: int
    count: int
    shape: list[int]
    # Unless it is cut: of the ranks that have these elements, the one whose values count.
    owner: int
    travels: bool = False  # Only the owner has them, and there are other ranks.


def matrix_cost(shape: torch.Size) -> int:
    """The multiplications of a Newton-Schulz step: two products with the matrix, and a square."""
    if len(shape) < 2 or not shape.numel():
        return shape.numel()
    rows = shape[0] if len(shape) == 4 else shape[-2]  # A convolution's filters are rows.
    short, long = sorted((rows, shape.numel() // rows if len(shape) == 4 else shape[-1]))
    return shape.numel() // (short * long) * short * short * (2 * long + short)


def spread(costs: Mapping[_K, int], loads: list[int]) -> dict[_K, int]:
    """Gives each key, the dearest first, to the rank with the least load, and adds to that."""
    owners = {}
    for key in sorted(costs, key=costs.__getitem__, reverse=True):
        owners[key] = loads.index(min(loads))
        loads[owners[key]] += costs[key]
    return owners


def in_batches(
    keys: Iterable[_K], ranks: int, place: Callable[[_K], tuple[int | None, int]]
) -> list[list[_K]]:
    """At least one. `place` gives a key's rank, or None for all ranks, and its elements there.

    Each rank gets its keys in their order.
    """
    batches: list[list[_K]] = [[]]
    loads, current = [[0] * ranks], [0] * ranks
    for key in keys:
        owner, size = place(key)
        users = range(ranks) if owner is None else [owner]
        at = max(current[rank] for rank in users)
        while any(0 < loads[at][rank] > BATCH_ELEMENTS - size for rank in users):
            at += 1
            if at == len(batches):
                batches.append([])
                loads.append([0] * ranks)
        batches[at].append(key)
        for rank in users:
            current[rank] = at
            loads[at][rank] += size
    return batches
