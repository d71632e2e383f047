"""Keeps `optimizer.state` true in both directions, while the values rest elsewhere.

A parameter's entry is *closed*, and absent from the dictionary, until the user looks at it. It is
then *open*: an ordinary dict, which the user may change in any way. Before an update or a save,
`settle` hands the open entries to the store, and closes those that the user does not hold on to.
So a step that no look has preceded has nothing to do.
"""

import abc
import collections
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from shardline._params.handle import ParamHandle
from shardline._params.partitioned_tensor import PartitionedTensor
from shardline._params.tensors import local_of

Entry = dict[str, Any]


class StateStore(abc.ABC):
    """Where the state of the parameters rests while their entries are closed."""

    @abc.abstractmethod
    def show(self, handle: ParamHandle, entry: Entry) -> None:
        """Brings `entry`, which is empty or has been taken, up to date."""

    @abc.abstractmethod
    def check(self, handle: ParamHandle, entry: Entry) -> None:
        """Raises ValueError for an entry that it cannot take."""

    @abc.abstractmethod
    def take(self, entries: dict[ParamHandle, Entry]) -> None:
        """Makes the state what the entries say."""

    @abc.abstractmethod
    def forget(self, handles: list[ParamHandle]) -> None:
        """Drops what it keeps in Python for these, whose state is being restored."""

    @abc.abstractmethod
    def restore(self, entries: dict[ParamHandle, Entry]) -> None:
        """Takes the part of a checkpoint's entries that the engine has not restored."""

    @abc.abstractmethod
    def has(self, handle: ParamHandle) -> bool:
        """Whether the parameter has state. All ranks give the same answer, each by itself."""

    def is_copy(self, handle: ParamHandle, value: Any) -> bool:
        """Whether a value that it has shown goes stale at an update, unless it is shown again."""
        return False

    def agree(self, held: list[bool]) -> list[bool]:
        """Which entries stay open, given those that the user holds on this rank."""
        return held

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the state. Tensors that the user has kept keep their values."""


class LazyState(collections.defaultdict[Any, Any]):
    """The `optimizer.state` that opens entries as they are looked at."""

    view: "StateView | None" = None

    def __reduce_ex__(self, protocol: Any) -> Any:
        return collections.defaultdict(dict, self.items()).__reduce_ex__(protocol)


def _looking(name: str, at_key: bool) -> Callable[..., Any]:
    method = getattr(collections.defaultdict, name)

    def look_first(self: LazyState, *args: Any, **kwargs: Any) -> Any:
        if self.view is not None:
            self.view.open_key(args[0]) if at_key and args else self.view.open_all()
        return method(self, *args, **kwargs)

    return look_first


_AT_KEY = ("__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault")
_AT_ALL = (
    *("__iter__", "__reversed__", "__len__", "__eq__", "__ne__", "__or__", "__ror__", "__ior__"),
    *("__repr__", "__copy__", "keys", "values", "items", "copy", "clear", "popitem", "update"),
)
for _name in (*_AT_KEY, *_AT_ALL):
    setattr(LazyState, _name, _looking(_name, at_key=_name in _AT_KEY))


def _references(container: dict[Any, Any], key: Any) -> int:
    return sys.getrefcount(dict.__getitem__(container, key))


def _is_held(container: dict[Any, Any], key: Any) -> bool:
    """Whether anything but `container` refers to its item. Dicts take no weak references."""
    return _references(container, key) > _references({0: object()}, 0)


def _local_entry(handle: ParamHandle, entry: Entry) -> Entry:
    """The stores know only local tensors."""
    return {k: handle.to_local(v) for k, v in entry.items()} if handle.distribution else entry


def _shown(handle: ParamHandle, local: Any, before: Any) -> Any:
    """The state of a DTensor is a DTensor too, and the same one for as long as it can be."""
    if not isinstance(local, PartitionedTensor):
        return local
    return before if local_of(before) is local and before is not local else handle.from_local(local)


class StateView:
    def __init__(self, optimizer: Optimizer, store: StateStore) -> None:
        """It takes over the state that `optimizer` has at the first `settle`."""
        self.store = store
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._handles: dict[int, ParamHandle] = {}
        self._open: dict[ParamHandle, None] = {}
        # The dictionary that is the optimizer's `state`, as of the last `settle`.
        self._state: dict[Any, Any] = {}

    def add(self, handle: ParamHandle) -> None:
        self._handles[id(handle.param)] = handle
        if type(self._state) is not LazyState or dict.__contains__(self._state, handle.param):
            self._open[handle] = None

    def open_key(self, key: Any) -> None:
        handle = self._handles.get(id(key))
        if handle is not None and handle not in self._open:
            self._show(handle)
            self._open[handle] = None

    def open_all(self) -> None:
        if len(self._open) < len(self._handles):
            for handle in self._handles.values():
                self.open_key(handle.param)
                if dict.__contains__(self._state, handle.param):  # For the parameters' order.
                    dict.__setitem__(self._state, handle.param, dict.pop(self._state, handle.param))

    def _show(self, handle: ParamHandle) -> None:
        entry = dict.get(self._state, handle.param, {})
        with torch.inference_mode(False):
            self.store.show(handle, local := _local_entry(handle, entry))
            if local is not entry:
                shown = {key: _shown(handle, value, entry.get(key)) for key, value in local.items()}
                entry.clear()
                entry |= shown
        if entry:
            dict.__setitem__(self._state, handle.param, entry)

    def _take(self, handles: Iterable[ParamHandle]) -> None:
        self.store.take({h: _local_entry(h, dict.get(self._state, h.param, {})) for h in handles})

    def check(self) -> None:
        """Raises ValueError if the optimizer has a new `state` that does not fit."""
        state = self._optimizer().state
        for handle in self._handles.values() if state is not self._state else ():
            self.store.check(handle, _local_entry(handle, state.get(handle.param, {})))

    def settle(self) -> None:
        """Takes in what the user has changed. It is collective if the store's `agree` is."""
        if (optimizer := self._optimizer()) is None:
            return
        if optimizer.state is not self._state:
            self._follow(optimizer)
        if not self._open:
            return
        self._take(self._open)
        self.refresh()
        if type(self._state) is not LazyState and not self._become_lazy(optimizer):
            return
        handles = sorted(self._open, key=lambda handle: handle.index)
        held = self.store.agree([self._is_entry_held(handle) for handle in handles])
        for handle in (handle for handle, stays in zip(handles, held, strict=True) if not stays):
            del self._open[handle]
            dict.pop(self._state, handle.param, None)

    @contextlib.contextmanager
    def in_store(self, handle: ParamHandle) -> Iterator[None]:
        """Inside it the store has one parameter's state, to be read or written directly."""
        if self._optimizer().state is not self._state:
            self.settle()
        if handle in self._open:
            self._take([handle])
        try:
            yield
        finally:
            if handle in self._open:
                self._show(handle)

    def _follow(self, optimizer: Optimizer) -> None:
        """`state` has been assigned, as it is by `load_state_dict`."""
        if not isinstance(optimizer.state, dict):
            raise ValueError(f"optimizer.state is a {type(optimizer.state).__name__}, not a dict")
        if isinstance(self._state, LazyState):
            self.open_all()  # The user may have kept it, to put it back later.
            self._state.view = None
        if isinstance(optimizer.state, LazyState):
            if optimizer.state.view is not None:  # It is another engine's.
                optimizer.state = collections.defaultdict(dict, optimizer.state.items())
            else:
                optimizer.state.view = self
        self._state = optimizer.state
        self._open = dict.fromkeys(self._handles.values())

    def _become_lazy(self, optimizer: Optimizer) -> bool:
        """The user's own dictionary stays in its place, all open, for as long as it is held."""
        self._state = {}
        held, self._state = _is_held(vars(optimizer), "state"), optimizer.state
        if self.store.agree([held])[0]:
            return False
        self._state = optimizer.state = lazy = LazyState(dict, optimizer.state)
        lazy.view = self
        return True

    def _is_entry_held(self, handle: ParamHandle) -> bool:
        if not dict.__contains__(self._state, handle.param):
            return False
        if _is_held(self._state, handle.param):
            return True
        entry = dict.__getitem__(self._state, handle.param)
        return any(self.store.is_copy(handle, entry[key]) and _is_held(entry, key) for key in entry)

    def refresh(self) -> None:
        """After the store's values have changed."""
        for handle in sorted(self._open, key=lambda handle: handle.index):
            self._show(handle)

    def others(self) -> dict[Any, Any]:
        """The state under keys that are not the engine's parameters."""
        return {k: v for k, v in dict.items(self._state) if id(k) not in self._handles}

    def set_others(self, others: dict[Any, Any]) -> None:
        for key in self.others():
            dict.__delitem__(self._state, key)
        dict.update(self._state, others)

    @contextlib.contextmanager
    def replaced(
        self, entries: dict[ParamHandle, Entry], handles: Iterable[ParamHandle]
    ) -> Iterator[None]:
        """For the optimizer's own step: `state` has the store's `entries`, and changes them."""
        optimizer, shown = self._optimizer(), self._state
        own = {handle.local: entries[handle] for handle in handles if handle in entries}
        optimizer.state = collections.defaultdict(dict, self.others() | own)
        try:
            yield
        finally:
            state, optimizer.state = optimizer.state, shown
            for handle in handles:
                entries[handle] = state.pop(handle.local, {})
            self.set_others({k: v for k, v in state.items() if id(k) not in self._handles})

    def has_state(self) -> bool:
        """Whether `close` would take any away from the optimizer."""
        return self._optimizer().state is self._state and any(
            dict.get(self._state, handle.param) if handle in self._open else self.store.has(handle)
            for handle in self._handles.values()
        )

    def close(self) -> None:
        """Leaves the optimizer with no state for the engine's parameters."""
        if isinstance(self._state, LazyState):
            self._state.view = None
        optimizer = self._optimizer()
        if optimizer is not None and optimizer.state is self._state:
            optimizer.state = collections.defaultdict(dict, self.others())
        self._state, self._open, self._handles = {}, {}, {}
        self.store.close()
