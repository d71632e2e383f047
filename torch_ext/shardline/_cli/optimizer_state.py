"""What each optimizer that `shardline plan` knows keeps for the parameters of one rank."""

import heapq
import math
from typing import Any

# Each with its type in a config, and the moments that the engine keeps for it.
OPTIMIZERS = {
    "adamw": ("AdamW", 2),
    "lion": ("Lion", 1),
    "adafactor": ("Adafactor", 0),
    "muon": ("Muon", 0),
}
_FLOAT_BYTES = 4


def with_own_state(
    optimizer: str,
    params: list[dict[str, Any]],
    shapes: dict[str, tuple[int, ...]],
    ranks: int,
    shard_size: int,
) -> list[dict[str, Any]]:
    """The ParamSpec messages, with `own_state_bytes` for the fullest of the data `ranks`."""
    trained = {param["name"]: shapes[param["name"]] for param in params if param["trainable"]}
    elements: dict[str, int] = {}
    if optimizer == "adafactor":
        elements = {name: _factored(shape) for name, shape in trained.items()}
    elif optimizer == "muon":
        elements = _of_the_fullest(trained, ranks, shard_size)
    return [
        param | {"own_state_bytes": _FLOAT_BYTES * elements[param["name"]]}
        if param["name"] in elements
        else param
        for param in params
    ]


def _factored(shape: tuple[int, ...]) -> int:
    """Every rank has a number for each row and each column of a matrix, and all of a vector."""
    if len(shape) < 2:
        return math.prod(shape)
    return math.prod(shape[:-2]) * (shape[-2] + shape[-1])


def _of_the_fullest(
    shapes: dict[str, tuple[int, ...]], ranks: int, shard_size: int
) -> dict[str, int]:
    """Muon's matrices go whole to the rank that has least. AdamW's two moments stay in shards."""
    sizes = {name: math.prod(shape) for name, shape in shapes.items()}
    for_adam = {
        name: 2 * math.ceil(size / shard_size)
        for name, size in sizes.items()
        if len(shapes[name]) < 2 or "embed" in name.lower() or "lm_head" in name.lower()
    }
    matrices = sorted((name for name in sizes if name not in for_adam), key=lambda n: -sizes[n])
    loads = [(0, rank) for rank in range(min(ranks, len(matrices)))]
    held: list[dict[str, int]] = [{} for _ in loads]
    for name in matrices:
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], rank))
        held[rank][name] = sizes[name]
    return for_adam | max(held, key=lambda own: sum(own.values()), default={})
