"""The tensor that stands for a gradient or for optimizer state, or for a view of one.

It has the whole shape, while each rank has only its part of the values. Element-wise operators run
on that part, and reductions to one number exchange only the parts' results. Any other operator
gathers the values for as long as it runs. 16-bit tensors keep and compute their values in fp32.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.utils import _foreach_utils

from shardline._params.memoryless import MemorylessTensor
from shardline._params.operators import (
    Access,
    call_mapped,
    classify,
    is_collective,
    items_of,
    leaves_of,
    map_leaves,
    written_leaves,
)
from shardline._params.partition import Computed, Partition
from shardline._params.partition_ops import (
    Reduction,
    commutes_with_average,
    factor_of,
    is_elementwise,
    is_foreach,
)
from shardline._params.tensors import local_of
from shardline._runtime.edits import digest_of
from shardline._util.checksum import checksum
from shardline._util.dynamo import hide_from_dynamo

_NARROW = (torch.float16, torch.bfloat16)
_COPY_REMEDY = "Take a copy with `.clone()` on every rank"
_aten = torch.ops.aten
_Arguments = tuple[Any, ...]


@dataclasses.dataclass
class _Source:
    """What a tensor shares with its views. They keep it when the tensor's `.data` is assigned."""

    partition: Partition


class PartitionedTensor(MemorylessTensor):
    # The strides and the offset refer to the flat array of all its elements.
    _source: _Source
    _is_alias = False

    @staticmethod
    def __new__(
        cls: type["PartitionedTensor"], source: _Source, like: torch.Tensor
    ) -> "PartitionedTensor":
        geometry = (like.shape, like.stride(), like.storage_offset(), like.dtype)
        self = cls._allocate(geometry, source.partition.handle.device)
        self._source = source
        return self

    @property
    def _partition(self) -> Partition:
        return self._source.partition

    @classmethod
    def of(
        cls, partition: Partition, dtype: torch.dtype, shape: Sequence[int] | None = None
    ) -> "PartitionedTensor":
        shape = partition.handle.shape if shape is None else shape
        return cls(_Source(partition), torch.empty(shape, dtype=dtype, device="meta"))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: _Arguments = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        access, ours = classify(func), leaves_of(PartitionedTensor, args, kwargs)
        first = ours[0]
        if access is Access.COMPOSITE:
            return func.decompose(*args, **kwargs)
        if access is Access.RESHAPE_IN_PLACE:
            first._refuse(f"{func} would change a shape or storage", _COPY_REMEDY)
        if is_collective(func):
            first._refuse("torch.distributed cannot take it", "It is the same on all ranks already")
        if access is Access.VIEW and args[0] is first:
            return first._view(func, args[1:], kwargs)
        if access is Access.SHAPE_ONLY and args[0] is first:
            like = torch.empty_strided(
                first.shape, first.stride(), dtype=first.dtype, device=first.device
            )
            return func(like, *args[1:], **kwargs)
        if (reduction := Reduction.of(func, args, kwargs)) and all(map(_is_whole, ours)):
            return _reduce(reduction, func, args, kwargs)
        if func is _aten._amp_foreach_non_finite_check_and_unscale_.default:
            return unscale(*args)
        if (factor := factor_of(func, args, kwargs)) is not None:
            if is_foreach(func):
                if not (rest := [tensor for tensor in args[0] if not _multiply(tensor, factor)]):
                    return None
                return _run_each(func, (rest, args[1]), kwargs)
            if _multiply(args[0], factor):
                return args[0]
        return _run_each(func, args, kwargs) if is_foreach(func) else _run(func, args, kwargs, {})

    def _within(self, whole: torch.Tensor) -> torch.Tensor:
        offset = whole.storage_offset() + self.storage_offset()
        return whole.as_strided(self.shape, self.stride(), offset)

    def _view(self, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
        def wrap(view: torch.Tensor) -> torch.Tensor:
            if view.dtype != self.dtype or view.is_neg():
                self._refuse(f"it cannot be viewed as {view.dtype}", _COPY_REMEDY)
            alias = PartitionedTensor(self._source, view)
            alias._is_alias = True
            return alias

        # Autograd cannot make an inference tensor a view of an ordinary one.
        leave = torch.is_inference_mode_enabled() and not self.is_inference()
        with torch.inference_mode(False) if leave else contextlib.nullcontext():
            numel = self._partition.handle.shape.numel()
            whole = torch.empty(numel, dtype=self.dtype, device="meta")
            return map_leaves(wrap, func(self._within(whole), *args, **kwargs))

    @property
    def _label(self) -> str:
        return self._partition.name

    # What follows reaches for memory without going through the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # A write to the copy would be lost.
        return array

    def data_ptr(self) -> NoReturn:
        self._refuse("data_ptr() needs it whole in memory", _COPY_REMEDY)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if self._partition.handle.runtime.ranks == 1:
            return repr(self.clone())
        # Printing on one rank must not start a collective.
        name = self._partition.name
        return f"PartitionedTensor({name}, size={tuple(self.shape)}, dtype={self.dtype})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "data":
            super().__setattr__(name, value)
        elif self._is_alias:
            self._refuse("only its own `.data` can be assigned, not a view's", "Use `copy_`")
        elif (value.shape, value.dtype, value.device) == (self.shape, self.dtype, self.device):
            self._assign(value.detach())
        else:
            problem = "its `.data` can take only a tensor of the same shape, dtype and device"
            self._refuse(problem, "Convert the new value first")

    def _assign(self, value: torch.Tensor) -> None:
        source, partition = self._source, self._partition
        if getattr(value, "_source", None) is source and _is_whole(value):
            return  # As in `Module.to`, when nothing changes.
        source.partition = Computed(partition, partition.load(), partition.digest)
        self._source = _Source(partition)
        self.copy_(value)


hide_from_dynamo(PartitionedTensor.__torch_dispatch__)
# So that torch's clipping functions pass all gradients in one call.
_foreach_utils._foreach_supported_types.append(PartitionedTensor)  # type: ignore[arg-type]


def own_elements(tensor: torch.Tensor, like: Partition) -> tuple[torch.Tensor, int] | None:
    """This rank's elements and their digest, if `tensor` is cut as `like` is."""
    if isinstance(tensor, PartitionedTensor) and _is_whole(tensor):
        partition = tensor._partition
        if partition.handle is like.handle:
            return partition.load(), digest_of(partition.name, partition.digest)
    return None


def _is_whole(tensor: Any) -> bool:
    """Whether it has all of its partition's elements, in their order."""
    return bool(tensor.numel() == tensor._partition.handle.shape.numel() and tensor.is_contiguous())


def _multiply(tensor: torch.Tensor, factor: float) -> bool:
    """As `Partition.multiply`."""
    ours = isinstance(tensor, PartitionedTensor) and _is_whole(tensor)
    return ours and tensor._partition.multiply(factor)  # type: ignore[attr-defined]


def unscale(gradients: list[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> None:
    """GradScaler's operator. The norms tell all ranks alike of an overflow on any."""
    is_finite = torch.stack(torch._foreach_norm(gradients)).isfinite().all()
    found_inf.masked_fill_(~local_of(is_finite), 1)
    torch._foreach_mul_(gradients, factor.reshape(()))


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _NARROW else tensor


def _reduce(reduction: Reduction, func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    if not is_foreach(func):
        return reduction.run([args[0]._partition])[0]
    results: dict[int, torch.Tensor] = {}
    engines: dict[object, dict[int, Partition]] = {}
    for place, tensor in enumerate(args[0]):
        if isinstance(tensor, PartitionedTensor):
            engines.setdefault(tensor._partition.handle.runtime, {})[place] = tensor._partition
        else:
            results[place] = func([tensor], *args[1:], **kwargs)[0]
    for partitions in engines.values():
        results |= zip(partitions, reduction.run(list(partitions.values())), strict=True)
    return [results[place] for place in range(len(results))]


def _run_each(func: Any, args: _Arguments, kwargs: dict[str, Any]) -> Any:
    """Runs a `_foreach_` operator on one item of its lists at a time, to bound the memory."""
    results: list[torch.Tensor] = []
    checksums: dict[int, int] = {}
    for given, item in items_of(func, args, kwargs):
        ours = leaves_of(PartitionedTensor, given, item)
        results += (_run(func, given, item, checksums) if ours else func(*given, **item)) or []
    return results if func._schema.returns else None


def _run(func: Any, args: _Arguments, kwargs: dict[str, Any], checksums: dict[int, int]) -> Any:
    written = written_leaves(func, args, kwargs)
    first, *others = leaves_of(PartitionedTensor, args, kwargs)
    is_target = len(written) == 1 and written[0] is first and not others
    local = first._partition.unaveraged() if is_target else None
    if local is not None and commutes_with_average(func, kwargs):  # Each rank may add its own.
        call_mapped(func, lambda v: first._within(local) if v is first else v, args, kwargs)
        return _written_result(func, written)
    if _stays_on_shards(func, args, kwargs, written):
        return _run_on_shards(func, args, kwargs, written, checksums)
    return _run_gathered(func, args, kwargs, written)


def _stays_on_shards(
    func: Any, args: _Arguments, kwargs: dict[str, Any], written: list[Any]
) -> bool:
    """The answer is the same on all ranks."""
    if not is_elementwise(func):
        return False
    ours = leaves_of(PartitionedTensor, args, kwargs)
    shape, handle = ours[0].shape, ours[0]._partition.handle
    # As with `.clone()`, users expect a plain tensor of `.cpu()` and of `.to(copy=True)`.
    converts = kwargs.get("dtype") not in (None, ours[0].dtype)
    if func is _aten._to_copy.default and not (converts and "device" not in kwargs):
        return False
    shapes = [leaf.shape for leaf in leaves_of(torch.Tensor, args, kwargs)]
    return (
        len(shape) > 0
        and all(isinstance(tensor, PartitionedTensor) for tensor in written)
        and all(_is_whole(t) and t.shape == shape and t._partition.handle is handle for t in ours)
        and all(_broadcasts(other, shape) for other in shapes)
    )


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def _run_on_shards(
    func: Any,
    args: _Arguments,
    kwargs: dict[str, Any],
    written: list[PartitionedTensor],
    checksums: dict[int, int],
) -> Any:
    first = leaves_of(PartitionedTensor, args, kwargs)[0]
    like = first._partition
    loaded: dict[Partition, torch.Tensor] = {}
    history: list[object] = [str(func)]

    def local(value: Any) -> Any:
        if isinstance(value, PartitionedTensor):
            partition = value._partition
            history.append((partition.name, partition.digest))
            if partition not in loaded:
                loaded[partition] = _widen(partition.load())
            return loaded[partition]
        if not isinstance(value, torch.Tensor):
            history.append(value if isinstance(value, int | float | complex | str) else None)
            return value
        plain = value if type(value) in (torch.Tensor, torch.nn.Parameter) else value.clone()
        if id(value) not in checksums:
            checksums[id(value)] = checksum(plain)
        history.append(checksums[id(value)])
        return _widen(like.own_part(plain.expand(first.shape)) if plain.dim() else plain)

    def empty(value: Any) -> Any:
        has_elements = isinstance(value, torch.Tensor) and value.dim() > 0
        return torch.empty(0, dtype=value.dtype, device=value.device) if has_elements else value

    def wrap(own: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return PartitionedTensor.of(Computed(like, _widen(own), digest), dtype, first.shape)

    # This call has torch check the dtypes as they are declared, and tell those of the results.
    declared = call_mapped(func, empty, args, kwargs)
    result = call_mapped(func, local, args, kwargs)
    digest = digest_of(history)
    for tensor in written:
        tensor._partition.store(loaded[tensor._partition], digest)
    if written:
        return _written_result(func, written)
    if isinstance(result, torch.Tensor):
        return wrap(result, declared.dtype)
    return type(result)(wrap(a, b.dtype) for a, b in zip(result, declared, strict=True))


def _written_result(func: Any, written: Sequence[torch.Tensor]) -> Any:
    returns = len(func._schema.returns)
    return None if returns == 0 else written[0] if returns == 1 else tuple(written)


def _run_gathered(func: Any, args: _Arguments, kwargs: dict[str, Any], written: list[Any]) -> Any:
    # For each partition its values, and those in the tensor's own dtype, which the operator sees.
    wholes: dict[Partition, tuple[torch.Tensor, torch.Tensor]] = {}
    unwrapped: list[tuple[torch.Tensor, PartitionedTensor]] = []
    exact = func is _aten._to_copy.default and kwargs.get("dtype") is not None

    def unwrap(value: Any) -> Any:
        if not isinstance(value, PartitionedTensor):
            return value
        if value._partition not in wholes:
            whole = value._partition.gather()
            wholes[value._partition] = whole, whole if exact else whole.to(value.dtype)
        unwrapped.append((value._within(wholes[value._partition][1]), value))
        return unwrapped[-1][0]

    def rewrap(value: Any) -> Any:
        return next((ours for plain, ours in unwrapped if plain is value and written), value)

    result = call_mapped(func, unwrap, args, kwargs)
    for partition in dict.fromkeys(
        t._partition for t in written if isinstance(t, PartitionedTensor)
    ):
        old, new = (partition.own_part(whole) for whole in wholes[partition])
        # The elements that the operator has left alone keep their precision.
        own = torch.where(old.to(new.dtype) == new, old, new)
        partition.store(own, checksum(wholes[partition][1]))
    return map_leaves(rewrap, result)
