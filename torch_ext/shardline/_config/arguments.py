"""Readers for the arguments of an optimizer or a scheduler, made from its annotations.

torch's classes check few types: they would take the string "false" for true, or NaN for a rate.
"""

import collections.abc
import inspect
import math
import sys
import types
import typing
from typing import Any, Literal

from shardline._config import value_types
from shardline._config.value_types import Reader

# torch's schedulers accept 0 for these, and divide by it in a later step.
_DIVISORS = ("step_size", "T_max")


def reader_of(kind: type, argument: inspect.Parameter) -> Reader:
    """A number may be negative only if its default is."""
    annotation, default = argument.annotation, argument.default
    if isinstance(annotation, str):
        names = vars(collections.abc) | vars(sys.modules[kind.__module__])
        holder = types.SimpleNamespace(__annotations__={"value": annotation})
        try:
            annotation = typing.get_type_hints(holder, names)["value"]
        except NameError:
            annotation = argument.empty
    if annotation is argument.empty:
        if not isinstance(default, bool | int | float | str):
            return value_types.anything
        annotation = float if type(default) is int else type(default)
    if isinstance(default, int | float) and default < 0:
        return _reader(annotation, default if annotation is int else -math.inf)
    return _reader(annotation, int(argument.name in _DIVISORS))


def _reader(annotation: Any, least: float) -> Reader:
    origin, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return _any_of([_reader(part, least) for part in parts])
    if origin is Literal:
        return value_types.one_of(*parts)
    if origin is tuple and parts and ... not in parts:
        return _tuple_of([_reader(part, least) for part in parts])
    if origin in (tuple, list, collections.abc.Sequence, collections.abc.Iterable) and parts:
        return _list_of(_reader(parts[0], least))
    if origin is int:
        return value_types.whole(int(max(least, -1)), value_types.MAX_SIZE)
    simple = {float: value_types.number(least), bool: value_types.flag, str: value_types.text}
    if origin in simple:
        return simple[origin]
    return _instance_of(origin) if isinstance(origin, type) else value_types.anything


def _any_of(readers: list[Reader]) -> Reader:
    def read(value: Any) -> Any:
        expected = []
        for reader in readers:
            try:
                return reader(value)
            except ValueError as error:
                expected.append(str(error))
        raise ValueError(", or ".join(expected))

    return read


def _tuple_of(readers: list[Reader]) -> Reader:
    def read(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple) or len(value) != len(readers):
            raise ValueError(f"a list of {len(readers)} values")
        return tuple(map(_item, readers, value))

    return read


def _list_of(reader: Reader) -> Reader:
    def read(value: Any) -> list[Any]:
        if not isinstance(value, list | tuple | range):
            raise ValueError("a list")
        return [_item(reader, item) for item in value]

    return read


def _item(reader: Reader, value: Any) -> Any:
    try:
        return reader(value)
    except ValueError as expected:
        raise ValueError(
            f"a list that has {expected} in place of {value_types.shown(value)}"
        ) from None


def _instance_of(kind: type) -> Reader:
    def read(value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError("null" if kind is types.NoneType else f"a {kind.__name__}")
        return value

    return read
