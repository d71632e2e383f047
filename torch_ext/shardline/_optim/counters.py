"""Lets a step that is called once for each batch count as one.

Each call starts from what the optimizer had before the first, outside its parameters' entries: the
values of its groups, its attributes and its helpers'. Afterwards it has the changes of all calls,
and where two have changed the same value, the later one's. So a counter advances once, even if only
some of the batches reach it.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline._optim.classes import Classes
from shardline._optim.object_graph import MISSING, arguments_of_count, attributes
from shardline._params.handle import find_handle

_MOST_COUNTERS = 256  # A larger tensor is data, and is not copied for each call.
# Values, by the keys that lead to them from the optimizer. A container comes before its items.
_Values = dict[tuple[Any, ...], Any]


class Counters:
    def __init__(self, optimizer: Optimizer, classes: Classes) -> None:
        self._optimizer, self._classes = optimizer, classes
        self._changes: _Values = {}

    @contextlib.contextmanager
    def around_call(self, is_last: bool) -> Iterator[None]:
        before = self._values()
        yield
        after = self._values()
        own = {
            path: after.get(path, MISSING)
            for path in before | after
            if not _is_same(before.get(path, MISSING), after.get(path, MISSING))
        }
        self._changes |= own
        if is_last:
            self._assign(self._changes)
        else:
            # What has come with a new container stays in that, for the end.
            kept = [path for path in own if path[:-1] not in own]
            self._assign({path: before.get(path, MISSING) for path in kept})

    def _inside(self, value: Any) -> Any:
        """What holds the items of a value that has some, and else None."""
        if isinstance(value, dict | list | tuple | collections.deque):
            return value
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
            is_small = value.numel() <= _MOST_COUNTERS and value.is_contiguous()
            return value.detach().view(-1) if is_small else None
        is_helper = self._classes.owns(type(value)) and not isinstance(value, nn.Module | type)
        return getattr(value, "__dict__", None) if is_helper else None

    def _values(self) -> _Values:
        found: _Values = {}
        seen = {id(self._optimizer)}

        def walk(path: tuple[Any, ...], items: Any) -> None:
            for key, value in items:
                is_entry = path == ("state",) and find_handle(id(key)) is not None
                if is_entry or (path[:1] == ("param_groups",) and key == "params"):
                    continue
                found[*path, key] = _frozen(value)
                if id(value) in seen or (inner := self._inside(value)) is None:
                    continue
                seen.add(id(value))
                inner = inner.tolist() if torch.is_tensor(inner) else inner
                walk((*path, key), inner.items() if isinstance(inner, dict) else enumerate(inner))

        walk((), attributes(self._optimizer).items())
        return found

    def _assign(self, values: _Values) -> None:
        present = [(path, value) for path, value in values.items() if value is not MISSING]
        absent = [(path, value) for path, value in values.items() if value is MISSING]
        for path, value in sorted(present, key=lambda item: len(item[0])) + absent[::-1]:
            holder: Any = vars(self._optimizer)
            with contextlib.suppress(LookupError):  # A later call has taken the container away.
                for key in path[:-1]:
                    holder = None if holder is None else self._inside(holder[key])
                _put(holder, path[-1], value)


def _put(holder: Any, key: Any, value: Any) -> None:
    if holder is None or isinstance(holder, tuple):
        return
    if value is MISSING:
        if not torch.is_tensor(holder):
            del holder[key]
    elif isinstance(holder, list | collections.deque) and key == len(holder):
        holder.append(value)
    else:
        holder[key] = value


def _frozen(value: Any) -> Any:
    """An `itertools.count` changes in place, and shows nothing of that in attributes."""
    numbers = arguments_of_count(value) if type(value) is itertools.count else None
    return itertools.count(*numbers) if numbers else value


def _is_same(old: Any, new: Any) -> bool:
    is_plain = type(old) is type(new) and isinstance(old, int | float | itertools.count)
    return old is new or (is_plain and repr(old) == repr(new))
