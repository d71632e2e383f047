"""How torch's operators treat their arguments."""

import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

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

# They update `running_mean` and `running_var`, which their schemas do not admit.
_UPDATES_STATISTICS = frozenset(
    f"aten::{name}"
    for name in (
        *("batch_norm", "instance_norm", "_batch_norm_impl_index", "batch_norm_update_stats"),
        *("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
        *("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"),
    )
)

# Besides the `_foreach_` operators, these treat each item of their lists on its own.
_ITEM_BY_ITEM = frozenset(f"aten::_fused_{name}_" for name in ("adam", "adamw", "adagrad", "sgd"))

_SEQUENCES = (list, tuple)
_T = TypeVar("_T")


class Access(enum.Enum):
    VALUES = enum.auto()
    VIEW = enum.auto()
    SHAPE_ONLY = enum.auto()
    OVERWRITE = enum.auto()
    RESHAPE_IN_PLACE = enum.auto()
    # Such as `_foreach_add_`, which may run on one item of its lists at a time.
    ITEM_BY_ITEM = enum.auto()
    # Such as `reshape`, which is a view or a copy. Only inference mode passes these on whole.
    COMPOSITE = enum.auto()


@functools.cache
def classify(func: Any) -> Access:
    name = func._schema.name
    if func.is_view:
        composite = func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        return Access.COMPOSITE if composite else Access.VIEW
    if torch.Tag.inplace_view in func.tags:
        return Access.RESHAPE_IN_PLACE
    if name in _OVERWRITES:
        return Access.OVERWRITE
    if name.startswith("aten::_foreach_") or name in _ITEM_BY_ITEM:
        return Access.ITEM_BY_ITEM
    return Access.SHAPE_ONLY if name in _SHAPE_ONLY else Access.VALUES


def is_collective(func: Any) -> bool:
    """These do not declare their writes, and finish later."""
    return func.namespace == "c10d" or (reads_later(func) and func._schema.is_mutable)


def reads_later(func: Any) -> bool:
    """These include the functional collectives, through which DTensors move."""
    return "c10d" in func.namespace


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Over an operator's argument or result. Unlike pytree, it leaves no reference cycles behind,
    which would keep gathered weights alive."""
    if isinstance(value, _SEQUENCES):
        return type(value)([map_leaves(function, item) for item in value])
    return function(value)


def map_arguments(
    function: Callable[[Any], Any], args: Any, kwargs: dict[str, Any], kind: type = object
) -> tuple[Any, dict[str, Any]]:
    """A call's arguments, with `function` applied to each leaf of that kind."""

    def leaf(value: Any) -> Any:
        return function(value) if isinstance(value, kind) else value

    return map_leaves(leaf, args), {name: map_leaves(leaf, value) for name, value in kwargs.items()}


def call_mapped(
    func: Any, function: Callable[[Any], Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Calls `func` with `function` applied to each leaf of the arguments."""
    args, kwargs = map_arguments(function, args, kwargs)
    return func(*args, **kwargs)


def leaves_of(kind: type[_T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[_T]:
    """Those of that kind among a call's arguments."""
    leaves: list[Any] = []
    map_leaves(leaves.append, [*args, *kwargs.values()])
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    statistics = ("running_mean", "running_var") if func._schema.name in _UPDATES_STATISTICS else ()
    return [
        (position, argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if is_collective(func)
        or argument.name in statistics
        or (argument.alias_info and argument.alias_info.is_write)
    ]


def written_leaves(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """What the call may write."""
    leaves: list[Any] = []
    for position, name in _written_arguments(func):
        if name in ("running_mean", "running_var") and not _is_training(func, args):
            continue
        map_leaves(leaves.append, args[position] if position < len(args) else kwargs.get(name))
    return leaves


def _is_training(func: Any, args: tuple[Any, ...]) -> bool:
    given = {
        argument.name: value for argument, value in zip(func._schema.arguments, args, strict=False)
    }
    return bool(given.get("training", given.get("use_input_stats", True)))


def items_of(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Cuts a call that goes item by item into calls whose lists have one item."""
    names = [argument.name for argument in func._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    # `scalars` may be a tensor, with one element for each item.
    lists = {n: v for n, v in given.items() if isinstance(v, list | tuple) or n == "scalars"}
    lengths = {len(value) for value in lists.values()} - {0}
    if len(lengths) != 1:
        yield args, kwargs  # torch has the error for it.
        return
    for i in range(lengths.pop()):
        item = given | {name: value[i : i + 1] for name, value in lists.items()}
        yield tuple(item.pop(name) for name in names[: len(args)]), item
