"""Which of torch's operators can run on each rank's elements alone, and how reductions end."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardline._params.partition import Partition
from shardline._params.reads import serve_readers
from shardline._runtime.edits import digest_of

_FOREACH = "_foreach_"
# torch does not tag these as pointwise.
_ALSO_ELEMENTWISE = frozenset({"zero", "fill", "copy", "masked_fill", "_to_copy", "floor_divide"})
# How the ranks' results for their own elements become that for all.
_COMBINE: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **dict.fromkeys(("sum", "nansum", "count_nonzero", "mean", "powsum"), torch.sum),
    **dict.fromkeys(("max", "amax", "any"), torch.max),
    **dict.fromkeys(("min", "amin", "all"), torch.min),
}
# In place, these give the same whether they come before or after an average over the ranks.
_LINEAR = frozenset({"add", "sub", "mul", "div", "neg", "copy", "zero", "fill"})
_NORMS = frozenset({"norm", "linalg_vector_norm"})


def is_foreach(func: Any) -> bool:
    return bool(func._opname.startswith(_FOREACH))


def _stem(func: Any) -> str:
    return str(func._opname).removeprefix(_FOREACH).removesuffix("_")


def commutes_with_average(func: Any, kwargs: dict[str, Any]) -> bool:
    return func._opname.endswith("_") and _stem(func) in _LINEAR and not kwargs.get("rounding_mode")


def factor_of(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> float | None:
    """The number by which the operator multiplies its first argument in place, if that is all."""
    if not func._opname.endswith("_") or _stem(func) not in ("mul", "div") or kwargs:
        return None
    value = args[1].item() if type(args[1]) is torch.Tensor and args[1].dim() == 0 else args[1]
    if not isinstance(value, int | float) or value == 0:
        return None
    return float(value) if _stem(func) == "mul" else 1 / value


@functools.cache
def is_elementwise(func: Any) -> bool:
    """Whether each element of the result depends only on the operands' elements at its place."""
    stem = _stem(func)
    # A clone is how users ask for a plain tensor. Random numbers depend on the element's place.
    if (
        func.namespace != "aten"
        or stem == "clone"
        or torch.Tag.nondeterministic_seeded in func.tags
    ):
        return False
    if any("Tensor" not in str(result.type) for result in func._schema.returns):  # As `equal`.
        return False
    if is_foreach(func) and (packet := getattr(torch.ops.aten, stem, None)):
        tagged = any(torch.Tag.pointwise in getattr(packet, o).tags for o in packet.overloads())
        return (tagged and stem not in _COMBINE) or stem in _ALSO_ELEMENTWISE
    return torch.Tag.pointwise in func.tags or stem in _ALSO_ELEMENTWISE


class Reduction:
    """An operator that reduces a tensor, or each one of a list, to a single number."""

    def __init__(self, func: Any, settings: dict[str, Any]) -> None:
        self._func, self._stem, self._settings = func, _stem(func), settings

    @classmethod
    def of(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> "Reduction | None":
        known = _stem(func) in _COMBINE or _stem(func) in _NORMS
        if func.namespace != "aten" or not known or func._schema.is_mutable:
            return None
        names = [argument.name for argument in func._schema.arguments]
        settings = dict(zip(names[1:], args[1:], strict=False)) | kwargs
        over_all = settings.get("dim") in (None, []) and not settings.get("keepdim")
        # An empty list means no dimension to `any` and `all`, and `max` of two is element-wise.
        if not over_all or "other" in names or (func._overloadname == "dims"):
            return None
        return cls(func, settings)

    def run(self, partitions: list[Partition]) -> list[torch.Tensor]:
        """Collective, in one exchange for all of `partitions`, which must be of one engine."""
        first = partitions[0]
        runtime = first.handle.runtime
        is_replicated = all(partition.is_replicated for partition in partitions)
        if self._order() == 2 and (squares := first.own_squares(partitions)) is not None:
            if not is_replicated:
                values, owned = self._exchange(partitions, squares)
                squares = values.where(owned, 0).sum(0).tolist()
            norms = torch.tensor(squares, dtype=torch.float64, device="cpu").sqrt()
            return list(norms.to(first.handle.device, self._settings.get("dtype") or torch.float32))
        if is_replicated or runtime.options.reproducible:  # The cut would show in the bits.
            return [self._apply(partition.gather()) for partition in partitions]
        parts = [self._own_result(partition) for partition in partitions]
        values, owned = self._exchange(
            partitions, torch.stack([p.double() for p in parts]).tolist()
        )
        return [
            self._combine(values[owned[:, i], i]).to(part.device, part.dtype)
            for i, part in enumerate(parts)
        ]

    def _exchange(
        self, partitions: list[Partition], results: list[float]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each rank and partition, its result and whether that counts here.

        It counts if the rank has any elements, and has them for this rank's copy of the parameter.
        """
        first, own = partitions[0], array.array("d", results)
        runtime = first.handle.runtime
        names = digest_of([(each.name, each.common_digest) for each in partitions], self._settings)
        others = f" and {len(partitions) - 1} more" * (len(partitions) > 1)
        label = f"the {self._stem} of {first.name}{others} ({names:08x})"
        counts = [partition.count for partition in partitions]
        serve_readers(first.handle)
        numbers = runtime.native.exchange([*array.array("q", own.tobytes()), *counts], label)
        rows = torch.tensor(numbers, device="cpu").view(runtime.ranks, 2, -1)
        masks = {
            ranks: torch.isin(torch.arange(runtime.ranks, device="cpu"), rows.new_tensor(ranks))
            for ranks in {each.handle.owner_ranks for each in partitions}
        }
        owners = torch.stack([masks[each.handle.owner_ranks] for each in partitions], 1)
        return rows[:, 0].view(torch.float64), owners & (rows[:, 1] > 0)

    def _apply(self, flat: torch.Tensor) -> torch.Tensor:
        if is_foreach(self._func):
            return self._func([flat], **self._settings)[0]  # type: ignore[no-any-return]
        return self._func(flat, **self._settings)  # type: ignore[no-any-return]

    def _own_result(self, partition: Partition) -> torch.Tensor:
        own = partition.load()
        result = self._apply(own if partition.count else own.new_zeros(1))  # Left out later.
        share = partition.count / partition.handle.shape.numel()
        return result * share if self._stem == "mean" else result

    def _order(self) -> float | None:
        """That of a norm."""
        order = next((self._settings[k] for k in ("ord", "p") if k in self._settings), None)
        return None if self._stem not in _NORMS else 2 if order is None else order

    def _combine(self, values: torch.Tensor) -> torch.Tensor:
        if (order := self._order()) is None:
            return _COMBINE[self._stem](values)
        # The norm of order 0 counts elements.
        return values.sum() if order == 0 else torch.linalg.vector_norm(values, order)
