"""Puts together the `state_dict` of a model whose parts and experts are on different ranks."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardline._checkpoint.all_ranks import AllRanks
from shardline._checkpoint.model_state import ModelState, name_clash
from shardline._checkpoint.open_checkpoint import Array
from shardline._checkpoint.weights_file import Contents
from shardline._params.region import Region
from shardline._util.freed_memory import Trimmer


@dataclasses.dataclass
class Spread:
    """One tensor of the whole model."""

    kind: str  # The field of `ModelState` that has it.
    array: Array
    # The first rank that has each of its regions. None is all of it.
    holders: dict[Region | None, int]

    def holder(self, region: Region | None) -> int | None:
        return self.holders.get(region)


class WholeModel:
    """Collective. Raises ValueError if two pipeline stages use one name for different weights."""

    def __init__(self, ranks: AllRanks, own: ModelState) -> None:
        self._ranks, self._own = ranks, own
        stages = ranks.of_stages(
            {"keys": own.keys, "ties": own.ties, "parameters": _parameters(own)}
        )
        _check_names(stages)
        # As in `ModelState`.
        self.keys: dict[str, str] = merged([stage["keys"] for stage in stages])
        self.ties: dict[str, str] = merged([stage["ties"] for stage in stages])
        names = [{*stage["keys"], *stage["parameters"]} for stage in stages]
        # The names of entries and parameters that earlier stages have, and that only others have.
        self.earlier = set().union(*names[: ranks.mesh.stage])
        self.elsewhere = set().union(*names) - names[ranks.mesh.stage]

    def tensors(self) -> dict[str, Spread]:
        """Collective. By name, in one order on all ranks."""
        ranks, own = self._ranks, _tensors(self._own)
        is_split = ranks.mesh.parts > 1 or bool(self._own.regions)
        found: dict[str, Spread] = {}
        for rank, tensors in (ranks.distinct(own) if is_split else {0: own}).items():
            for name, (kind, dtype, shape, ranges) in tensors.items():
                spread = found.setdefault(name, Spread(kind, Array(dtype, shape), {}))
                region = None if ranges is None else Region(tuple(shape), ranges)
                if region is None or 0 not in region.local_shape:
                    spread.holders.setdefault(region, rank)
        return found

    def contents(self, tensors: dict[str, Spread]) -> Contents:
        """Collective. For an export, on the first rank."""
        stages = self._ranks.of_stages((self._own.others, self._own.metadata))
        others, metadata = (merged([stage[field] for stage in stages]) for field in (0, 1))
        arrays = {name: spread.array for name, spread in tensors.items()}
        return Contents([*self.keys], arrays, self.ties, others, metadata)

    def gather(self, tensors: dict[str, Spread], take: Callable[[str, torch.Tensor], None]) -> None:
        """Collective. The first rank's `take` sees one whole tensor after another, flat."""
        ranks, trimmer = self._ranks, Trimmer()
        for name, spread in tensors.items():
            if name not in self._own.handles or spread.holders != {None: 0}:
                trimmer.note(spread.array.nbytes)
            with self._local(name) as local:
                whole = local if spread.holders == {None: 0} else self._join(spread, local)
                with ranks.together():
                    if ranks.is_first and whole is not None:
                        take(name, whole.reshape(-1))
            del local, whole

    @contextlib.contextmanager
    def _local(self, name: str) -> Iterator[torch.Tensor | None]:
        """Collective. What this rank's part has of the tensor."""
        own, value = self._own, None
        with contextlib.ExitStack() as stack:
            if name in own.handles and own.handles[name].tied_to is None:
                value = stack.enter_context(own.handles[name].held())
            with self._ranks.together():
                if name in own.derived:
                    value = own.compute(name)
                elif name in own.buffers:
                    value = own.buffers[name].detach().clone()
            yield value

    def _join(self, spread: Spread, local: torch.Tensor | None) -> torch.Tensor | None:
        ranks, array, whole = self._ranks, spread.array, None
        for region, holder in spread.holders.items():
            shape, piece = list(region.local_shape) if region else array.shape, None
            with ranks.together():
                if ranks.is_first and whole is None:
                    whole = torch.empty(array.shape, dtype=array.dtype, device="cpu")
                if ranks.rank == holder and local is not None:
                    piece = local.resolve_conj().resolve_neg().contiguous().view(shape)
                elif whole is not None:
                    piece = whole.new_empty(shape) if region else whole
            if holder != 0:
                ranks.send(holder, math.prod(shape) * array.dtype.itemsize, piece)
            if whole is not None and piece is not None and region is not None:
                region.paste(piece, whole)
        return whole if spread.holders else torch.empty(0, dtype=array.dtype, device="cpu")


def merged(values: list[Any]) -> Any:
    """Of the stages' dicts, or of their lists of names. The first that has a key counts."""
    if len(values) == 1:
        return values[0]
    if isinstance(values[0], list):
        return list(dict.fromkeys(name for names in values for name in names))
    result: dict[str, Any] = {}
    for value in values:
        result |= {key: item for key, item in value.items() if key not in result}
    return result


def _parameters(model: ModelState) -> dict[str, tuple[str, bool]]:
    """By all their names: the stored name, and whether the weight is an earlier stage's."""
    stored = {handle: name for name, handle in model.handles.items()}
    named = {n: h for n, h in model.handles.items() if h.tied_to is None} | model.attributes
    return {n: (stored[h], h.tied_to is not None) for n, h in named.items() if h in stored}


def _check_names(stages: list[dict[str, Any]]) -> None:
    seen: dict[str, str] = {}
    for stage in stages:
        for name, (stored, is_tied) in stage["parameters"].items():
            if name in seen and not (is_tied and seen[name] == stored):
                raise name_clash(name)
            seen[name] = stored


def _tensors(model: ModelState) -> dict[str, Any]:
    handles = {name: handle for name, handle in model.handles.items() if handle.tied_to is None}
    kinds: dict[str, Any] = {"buffers": model.buffers, "handles": handles, "derived": model.derived}
    found = {}
    for kind, items in kinds.items():
        for name, item in items.items():
            region = model.regions.get(name)
            shape = list(region.shape if region else item.shape)
            found[name] = kind, item.dtype, shape, region and region.ranges
    return found
