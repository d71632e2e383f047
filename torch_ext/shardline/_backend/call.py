"""A collective on tensors, and the checks of one rank's arguments."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardline import _native


class Kind(enum.IntEnum):
    """Collective::Kind in comm/collective/collective.h."""

    BARRIER = 0
    BROADCAST = 1
    ALL_GATHER = 2
    ALL_TO_ALL = 3
    REDUCE_SCATTER = 4
    ALL_REDUCE = 5
    REDUCE = 6
    GATHER = 7
    SCATTER = 8


class Op(NamedTuple):
    code: int  # An index into _native.REDUCE_OPS.
    factor: float | Tensor | None = None  # Multiplies this rank's input first.


# One tensor, a tensor for each rank, or nothing on this rank.
Side = Tensor | Sequence[Tensor] | None


class Call(NamedTuple):
    """As in comm/collective/collective.h. `size` is that of one piece, in bytes."""

    kind: Kind
    send: Side
    receive: Side
    dtype: torch.dtype
    size: int
    op: Op | None = None
    root: int = 0


# What the library calls each dtype. Other dtypes move as bytes.
SCALARS = {getattr(torch, name): code for code, name in enumerate(_native.SCALARS) if code}
SCALARS |= {dtype: SCALARS[dtype.to_real()] for dtype in (torch.chalf, torch.cfloat, torch.cdouble)}

_NAMES = {"SUM": "sum", "AVG": "average", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_NAMES |= {"BAND": "bitwise and", "BOR": "bitwise or", "BXOR": "bitwise xor"}
OPS = {name: Op(_native.REDUCE_OPS.index(own)) for name, own in _NAMES.items()}


def _suits(name: str, dtype: torch.dtype) -> bool:
    if dtype.is_complex:
        return name in ("SUM", "AVG")
    if dtype.is_floating_point:
        return not name.startswith("B")
    return name != "AVG" or dtype != torch.bool


_FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
# By hash, which is the quickest way to learn what a ReduceOp is.
_REDUCTIONS = {
    (hash(dist.ReduceOp(getattr(dist.ReduceOp, name))), dtype): op
    for name, op in OPS.items()
    for dtype in [*SCALARS, *_FLOAT8]
    if _suits(name, dtype)
}


def op_for(given: Any, dtype: torch.dtype) -> Op:
    """`given` is a ReduceOp."""
    if op := _REDUCTIONS.get((hash(given), dtype)):
        return op
    if given.op == dist.ReduceOp.PREMUL_SUM and (dtype.is_floating_point or dtype.is_complex):
        return Op(OPS["SUM"].code, given.__getstate__()[1])
    raise ValueError(f"{dtype} cannot be reduced by {given.op.name}")


def only(given: Any) -> Any:
    """torch wraps a call's tensor, or its list of tensors, in one more list."""
    if isinstance(given, Tensor):
        return given
    if len(given) != 1:
        raise ValueError(f"a rank takes part with one tensor, not {len(given)}")
    return given[0]


def one_for_each(given: Sequence[Any], like: Tensor, ranks: int, name: str) -> Sequence[Tensor]:
    tensors = given if given and isinstance(given[0], Tensor) else only(given)
    if len(tensors) != ranks:
        raise ValueError(f"{name} has {len(tensors)} tensors, and the group has {ranks} ranks")
    for tensor in tensors:
        check_alike(tensor, like, name)
    return list(tensors)


def check_alike(tensor: Tensor, like: Tensor, name: str) -> None:
    if tensor.dtype != like.dtype or tensor.device != like.device:
        raise ValueError(
            f"{name} is {tensor.dtype} on {tensor.device}, but the call's other tensor is "
            f"{like.dtype} on {like.device}"
        )


def check_size(tensor: Tensor, expected: int, name: str) -> None:
    if tensor.numel() != expected:
        raise ValueError(f"{name} has {tensor.numel()} elements, and should have {expected}")


def check_root(root: int, ranks: int) -> int:
    if not 0 <= root < ranks:
        raise ValueError(f"the root is {root}, and the group has {ranks} ranks")
    return root


def split_rows(tensor: Tensor, splits: Sequence[int], ranks: int, name: str) -> Sequence[Tensor]:
    """No splits mean equal ones."""
    rows = tensor.shape[0] if tensor.dim() else 1
    if not splits and rows % ranks:
        raise ValueError(f"the {rows} rows of {name} cannot be divided among {ranks} ranks")
    splits = splits or [rows // ranks] * ranks
    if len(splits) != ranks or min(splits) < 0 or sum(splits) != rows:
        raise ValueError(f"{list(splits)} does not split the {rows} rows of {name} in {ranks}")
    return list(torch.atleast_1d(tensor.detach()).split(list(splits)))


def bytes_of(tensor: Tensor) -> int:
    """Unlike `nbytes`, it suits any layout."""
    return tensor.numel() * tensor.itemsize


def range_name(calls: Sequence[Call], queued: bool) -> str:
    """For a profiler. The bytes are those of the larger side, as in the engine's ranges."""
    size = sum(
        max(sum(map(bytes_of, tensors_of(side))) for side in (call.send, call.receive))
        for call in calls
    )
    return f"{calls[0].kind.name.lower()} {size} B{', queued' * queued}"


def tensors_of(side: Side) -> Sequence[Tensor]:
    return () if side is None else (side,) if isinstance(side, Tensor) else side
