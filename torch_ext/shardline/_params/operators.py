"""How torch's operators treat their arguments, and the one operator that we add."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch

from shardline._params.handle import find_by_key

_SHAPE_ONLY = frozenset(
    f"aten::{name}"
    for name in (
        *("empty_like", "full_like", "ones_like", "zeros_like"),
        *("rand_like", "randint_like", "randn_like", "is_pinned"),
        *("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
    )
)

# They write every element of their first argument and read none.
_OVERWRITES = frozenset(
    f"aten::{name}_"
    for name in (
        *("copy", "fill", "zero", "bernoulli", "cauchy", "exponential"),
        *("geometric", "log_normal", "normal", "random", "uniform"),
    )
)

# Views whose meaning is not captured by a shape, strides and an offset.
_LAZY_VIEWS = frozenset({"aten::_conj", "aten::_neg_view"})


class Access(enum.Enum):
    VALUES = enum.auto()
    VIEW = enum.auto()
    SHAPE_ONLY = enum.auto()
    OVERWRITE = enum.auto()
    RESHAPE_IN_PLACE = enum.auto()
    # Such as `reshape`, which is a view or a copy. Only inference mode passes these on whole.
    COMPOSITE = enum.auto()


@functools.cache
def classify(func: Any) -> Access:
    name = func._schema.name
    if func.is_view and name not in _LAZY_VIEWS:
        composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        return Access.COMPOSITE if composite else Access.VIEW
    if torch.Tag.inplace_view in func.tags:
        return Access.RESHAPE_IN_PLACE
    if name in _OVERWRITES:
        return Access.OVERWRITE
    return Access.SHAPE_ONLY if name in _SHAPE_ONLY else Access.VALUES


def is_collective(func: Any) -> bool:
    """These do not declare their writes, and finish later."""
    return "c10d" in func.namespace


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Over an operator's argument or result. Unlike pytree, it leaves no reference cycles behind,
    which would keep gathered weights alive."""
    if isinstance(value, list | tuple):
        return type(value)([map_leaves(function, item) for item in value])
    return function(value)


def written_leaves(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What the call may write."""
    schema, collective = func._schema, is_collective(func)
    leaves: list[Any] = []
    if schema.is_mutable or collective:
        for position, argument in enumerate(schema.arguments):
            if collective or (argument.alias_info and argument.alias_info.is_write):
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                map_leaves(leaves.append, given)
    return leaves


def _read_param(
    token: torch.Tensor, numel: int, dtype: torch.dtype, device: torch.device, use: int
) -> torch.Tensor:
    handle = find_by_key(int(token))
    if handle is None:
        raise RuntimeError("a compiled graph reads a parameter whose engine is gone")
    return handle.copy()


def _read_param_fake(
    token: torch.Tensor, numel: int, dtype: torch.dtype, device: torch.device, use: int
) -> torch.Tensor:
    return torch.empty(numel, dtype=dtype, device=device)


# A compiled graph's gather. It returns a copy, since the compiler reuses the memory of results.
# `use` differs at each place in the graph: if the backward pass's read were merged with the
# forward pass's, the whole weight would be saved in between.
_library = torch.library.Library("_shardline", "DEF")
_library.define(
    "read_param(Tensor token, SymInt numel, ScalarType dtype, Device device, int use) -> Tensor"
)
_library.impl("read_param", _read_param, "CompositeExplicitAutograd")
torch.library.register_fake("_shardline::read_param", _read_param_fake, lib=_library)
read_param = torch.ops._shardline.read_param.default
