"""Keeps the state of an optimizer that runs its own step in a swap file, while nothing uses it.

A tensor stays the same object in the same place, and gives up its memory. That is safe because only
tensors go that nothing else can reach: every way to them leads through a `state` or a store that
calls `load` first. A tensor that the user holds, or that shares its memory, therefore stays.
"""

import collections
import dataclasses
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardline import _native
from shardline._optim.classes import Classes
from shardline._optim.state_view import LazyState
from shardline._params.handle import find_handle
from shardline._params.tensors import data_of
from shardline._params.weight_aliases import count_users
from shardline._runtime.runtime import Runtime
from shardline._util.bridge import text_proto, to_capsule

_LEAST_BYTES = 4096  # A smaller tensor would take a page of the file and save less.


@dataclasses.dataclass
class _Region:
    """A place in the file. It serves the same key again in the next step."""

    number: int
    size: int
    tensor: weakref.ref[torch.Tensor] | None = None  # The one whose values it has.
    view: tuple[Any, ...] = ()  # The offset, shape and strides of that.

    def resting(self) -> torch.Tensor | None:
        return None if self.tensor is None else self.tensor()


class DiskState:
    """Tensors rest under keys of the caller's. An error of the disk fails all ranks."""

    def __init__(self, runtime: Runtime, classes: Classes) -> None:
        options, self._classes = runtime.options, classes
        self._file = _native.SwapStore(
            runtime.connection.native,
            options.offload_state.directory,
            text_proto(options.io_options()),
        )
        self._regions: dict[object, list[_Region]] = {}

    def store_item(self, key: object, label: str, container: dict[Any, Any], at: Any) -> None:
        """Writes out the tensors that can be reached only through `container[at]`."""
        if at in container:
            self.store(key, label, list(self._private_tensors(container, at)))

    def store(self, key: object, label: str, tensors: list[torch.Tensor]) -> None:
        """Nothing may use these host tensors until `load`. `label` names them in errors."""
        regions = self._regions.setdefault(key, [])
        for tensor in tensors:
            raw = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
            fits = (r for r in regions if r.size == len(raw) and r.resting() is None)
            if (region := next(fits, None)) is None:
                regions.append(region := _Region(self._file.add(label, len(raw)), len(raw)))
            self._file.write(region.number, to_capsule(raw))
            region.view = tensor.storage_offset(), tensor.shape, tensor.stride()
            region.tensor = weakref.ref(tensor)
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.new_zeros(()).expand(tensor.shape)
        for region in [region for region in regions if region.resting() is None]:
            regions[:] = [other for other in regions if other is not region]
            self._file.drop(region.number)

    def load(self, key: object) -> None:
        """Gives the tensors of a key their values back, if they rest."""
        for region in self._regions.get(key, ()):
            if (tensor := region.resting()) is not None:
                with torch.inference_mode(tensor.is_inference()):
                    raw = torch.empty(region.size, dtype=torch.uint8, device="cpu")
                    self._file.read(region.number, to_capsule(raw))
                    tensor.data = tensor.new_empty(0).set_(raw.untyped_storage(), *region.view)
                region.tensor = None

    def load_all(self) -> None:
        for key in self._regions:
            self.load(key)

    def _private_tensors(self, container: Any, at: Any) -> Iterator[torch.Tensor]:
        if _other_references(container, at) > 0:
            return
        value = container[at]
        if type(value) is torch.Tensor:
            in_torch = value._use_count() > 1  # type: ignore[attr-defined]
            if in_torch or value.requires_grad or weakref.getweakrefcount(value):
                return
            if value._is_view() and not isinstance(container, tuple):  # Its base keeps the memory.
                names, value = vars(value), data_of(value)
                vars(value).update(names)
                container[at] = value
            if _can_rest(value):
                yield value
            return
        if self._classes.owns(type(value)) and not isinstance(value, dict | nn.Module | type):
            value = getattr(value, "__dict__", value)
        if isinstance(value, dict | list | tuple | collections.deque):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                yield from self._private_tensors(value, key)


def _can_rest(tensor: torch.Tensor) -> bool:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    storage = tensor.untyped_storage()
    # Memory that cannot be resized may be NumPy's too.
    is_own = count_users(tensor) == 1 and storage.resizable() and not storage.is_shared()
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return is_own and is_plain and storage.nbytes() >= _LEAST_BYTES


def _references(container: Any, at: Any) -> int:
    return sys.getrefcount(container[at])


def _other_references(container: Any, at: Any) -> int:
    return _references(container, at) - _references([object()], 0)


class WholeStateOnDisk:
    """For optimizers that keep their `state` themselves. While it rests, a look loads an entry."""

    def __init__(self, optimizers: list[Optimizer], disk: DiskState) -> None:
        self._optimizers, self._disk = optimizers, disk

    def store(self) -> None:
        for place, members in enumerate(self._sharing()):
            kind = type(vars(members[0])["state"])
            if kind not in (dict, collections.defaultdict, LazyState) or _is_held(members):
                continue
            state: Any = vars(members[0])["state"]
            state = LazyState(getattr(state, "default_factory", None), state.items())
            for member in members:
                vars(member)["state"] = state
            loader = _Loader(self._disk, place, kind)
            try:
                for key in list(state):
                    name = handle.label if (handle := find_handle(id(key))) else "no parameter"
                    label = f"the optimizer state of {name}"
                    self._disk.store_item(loader.key_of(key), label, state, key)
            finally:
                state.view = loader

    def load(self) -> None:
        """Also gives the optimizers dictionaries of the kind that they had."""
        for members in self._sharing():
            is_held, state = _is_held(members), vars(members[0])["state"]
            if not isinstance(loader := getattr(state, "view", None), _Loader):
                continue
            loader.open_all()
            state.view = None
            plain = collections.defaultdict(state.default_factory, state)
            own = dict(plain) if loader.kind is dict else plain
            for member in () if is_held else members:
                vars(member)["state"] = own

    def _sharing(self) -> list[list[Optimizer]]:
        """A wrapper may have the dictionary of the optimizer that it wraps."""
        found = collections.defaultdict(list)
        for member in self._optimizers:
            if "state" in vars(member):
                found[id(vars(member)["state"])].append(member)
        return list(found.values())


def _is_held(members: list[Optimizer]) -> bool:
    return _other_references(vars(members[0]), "state") >= len(members)


@dataclasses.dataclass
class _Loader:
    """The `view` of a LazyState."""

    disk: DiskState
    place: int  # Among the dictionaries.
    kind: type  # Of the dictionary that it has replaced.

    def key_of(self, key: Any) -> object:
        return self.place, id(key) if torch.is_tensor(key) else key

    def open_key(self, key: Any) -> None:
        self.disk.load(self.key_of(key))

    def open_all(self) -> None:
        self.disk.load_all()
