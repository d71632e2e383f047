"""Turns what an optimizer holds into plain data and back: containers, tensors and helper objects.

A `Graph` is a table of nodes, so that what is shared or circular stays so. Decoding neither imports
a helper's class nor runs its constructor. It updates the objects that are present where it can,
since others may refer to them. docs/checkpoint-format.md lists the kinds of node.
"""

import ast
import collections
import dataclasses
import enum
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shardline._optim import random_state
from shardline._optim.classes import Classes, name_of, package_of
from shardline._params.handle import find_handle

# What a node gives that has no counterpart here. A dict leaves such an item out.
MISSING: Any = object()

_LEAVES = (type(None), int, float, str, bytes, torch.dtype, torch.device, torch.Size, PurePath)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_PLAIN_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
# How torch runs an optimizer, and what the constructor was given.
_PLUMBING = ("defaults", "_opt_called", "_zero_grad_profile_name", "_step_supports_amp_scaling")
_PLUMBING_PREFIXES = (
    *("_optimizer_step_", "_optimizer_state_dict_", "_optimizer_load_state_dict_"),
    *("_warned_", "_shardline_"),
)
_MEMBERS = ("params", "param_names")  # Of a parameter group.

_CPU = torch.device("cpu")

Node = dict[str, Any]


@dataclasses.dataclass
class Graph:
    """A value is a leaf, which stands for itself, or a list with the number of a node."""

    root: Any
    nodes: list[Node]
    # The tensors' memory, as bytes. Views of one tensor share an entry.
    storages: list[torch.Tensor]


def attributes(value: object) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    found = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else dict(state or {})
    return {name: item for name, item in found.items() if _may_be_state(value, name)}


def _may_be_state(owner: object, name: Any) -> bool:
    if type(name) is not str or (name.startswith("__") and name.endswith("__")):
        return False
    if not isinstance(owner, Optimizer):
        is_field = name in getattr(type(owner), "__dataclass_fields__", ())
        return is_field or not inspect.isfunction(getattr(type(owner), name, None))
    is_method = callable(getattr(type(owner), name, None))  # Or a wrapper around one.
    return not (is_method or name in _PLUMBING or name.startswith(_PLUMBING_PREFIXES))


def check_names(owner: object, node: Node) -> None:
    """Raises if the node of an object's attributes has one that no save writes."""
    for name, _ in node["items"]:
        if not _may_be_state(owner, name):
            kind = type(owner).__name__
            raise ValueError(f"the optimizer's state would replace {name!r} of {kind}, its code")


def set_attributes(owner: object, values: dict[str, Any], given: set[str]) -> None:
    """Leaves it with these and those named in `given`. It runs none of the class's code."""
    for name in (*values, *(attributes(owner).keys() - values.keys() - given)):
        slot = inspect.getattr_static(type(owner), name, None)
        if isinstance(slot, types.MemberDescriptorType):
            slot.__set__(owner, values[name]) if name in values else slot.__delete__(owner)
        elif name in values:
            vars(owner)[name] = values[name]
        else:
            del vars(owner)[name]


def is_leaf(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, _LEAVES) and not isinstance(value, enum.Enum)


def belongs_on(tensor: torch.Tensor, device: torch.device) -> bool:
    """Whether a tensor of an optimizer that works on `device` would follow it to another one.

    Where that is the CPU, only counters and the state of random numbers are known to stay.
    """
    if not tensor.is_cpu:
        return True
    return device.type == "cpu" and tensor.dim() > 0 and not random_state.is_state(tensor)


class Encoder:
    """`outside` gives a key for what is stored elsewhere, such as a parameter, and else None.

    Functions, the model and other packages' objects are not data. They become nodes of the kind
    `kept`, and `kept` lists them. `device` is the one that the optimizer works on.
    """

    def __init__(
        self,
        classes: Classes,
        outside: Callable[[Any], Any] = lambda _: None,
        device: torch.device = _CPU,
    ) -> None:
        self.tensors: list[torch.Tensor] = []
        self.objects: list[object] = []  # Those that are stored by their attributes.
        self.kept: list[Any] = []
        self._classes, self._outside, self._device = classes, outside, device
        self._nodes: list[Node] = []
        self._storages: dict[object, tuple[int, torch.Tensor]] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # It keeps the objects, and so their ids.

    @property
    def optimizers(self) -> list[Optimizer]:
        return [each for each in self.objects if isinstance(each, Optimizer)]

    def graph(self, value: Any) -> Graph:
        return Graph(self.add(value), self._nodes, [raw for _, raw in self._storages.values()])

    def add(self, value: Any) -> Any:
        if is_leaf(value):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self._nodes), value
            node: Node = {}
            self._nodes.append(node)
            key = self._outside(value)
            node |= self._describe(value) if key is None else {"kind": "outside", "key": key}
        return [self._seen[id(value)][0]]

    def _describe(self, value: Any) -> Node:
        kind = type(value)
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, dict):
            return self._mapping(value)
        if isinstance(value, tuple(_SEQUENCES.values())):
            base = next(name for name, base in _SEQUENCES.items() if isinstance(value, base))
            node = {"kind": base, "items": [self.add(item) for item in value]}  # type: ignore[attr-defined]
            if hasattr(value, "_fields") and self._classes.owns(kind):
                node["class"] = name_of(kind)
            return node | ({"maxlen": value.maxlen} if base == "deque" else {})  # type: ignore[attr-defined]
        if isinstance(value, complex):
            return {"kind": "complex", "items": [value.real, value.imag]}
        if generator := random_state.kind_of(value):
            state = self.add(random_state.state_of(value))
            return {"kind": "generator", "of": generator, "state": state}
        if kind is itertools.count and (numbers := arguments_of_count(value)):
            return {"kind": "count", "items": numbers}
        if isinstance(value, enum.Enum) and self._classes.owns(kind):
            return {"kind": "enum", "class": name_of(kind), "name": value.name}
        if self._has_data(value):
            self.objects.append(value)
            return {
                "kind": "object",
                "class": name_of(kind),
                "items": self._items(attributes(value)),
            }
        self.kept.append(value)
        return {"kind": "kept"}

    def _has_data(self, value: Any) -> bool:
        if isinstance(value, nn.Module):
            return not any(find_handle(id(p)) or self._outside(p) for p in value.parameters())
        if isinstance(value, Optimizer | LRScheduler):
            return package_of(type(value)) != "shardline"
        return not isinstance(value, type) and self._classes.owns(type(value))

    def _items(self, mapping: dict[Any, Any]) -> list[list[Any]]:
        return [[self.add(key), self.add(item)] for key, item in mapping.items()]

    def _mapping(self, value: dict[Any, Any]) -> Node:
        kind: type = type(value)
        if not self._classes.owns(kind):
            kind = next(base for base in reversed(_PLAIN_MAPPINGS) if isinstance(value, base))
        node: Node = {"kind": "dict", "class": name_of(kind)}
        if isinstance(value, collections.defaultdict):
            node["factory"] = getattr(value.default_factory, "__name__", None)
        members = value.get("params")
        if isinstance(members, list) and members and all(map(torch.is_tensor, members)):
            node["group"] = True
            value = {key: item for key, item in value.items() if key not in _MEMBERS}
        return node | {"items": self._items(value)}

    def _tensor(self, value: torch.Tensor) -> Node:
        if find_handle(id(value)) or value.is_meta:
            self.kept.append(value)
            return {"kind": "kept"}
        if hasattr(value, "__tensor_flatten__") and self._classes.owns(type(value)):
            names, context = value.__tensor_flatten__()
            inner = {name: getattr(value, name) for name in names}
            parts = [inner, context, value.shape, value.stride()]
            return {"kind": "subclass", "class": name_of(type(value)), "parts": self.add(parts)}
        if value.is_sparse:
            return {"kind": "sparse", "dense": self.add(value.to_dense())}
        plain = value.detach().resolve_conj().resolve_neg()
        if type(plain) is not torch.Tensor:  # One that stands for sharded values.
            plain = plain.clone()
        else:
            self.tensors.append(value)
        storage = plain.untyped_storage()
        raw = plain.new_empty(0, dtype=torch.uint8).set_(storage)
        number, _ = self._storages.setdefault(storage._cdata, (len(self._storages), raw))
        return {
            "kind": "parameter" if isinstance(value, nn.Parameter) else "tensor",
            "storage": number,
            "dtype": plain.dtype,
            "view": [plain.storage_offset(), list(plain.shape), list(plain.stride())],
            "requires_grad": value.requires_grad and value.is_leaf,
            "on_device": belongs_on(value, self._device),
        }


def arguments_of_count(count: Any) -> list[Any]:
    """Only its text tells where it stands. The list is empty unless it counts in plain numbers."""
    try:
        return list(ast.literal_eval(repr(count).removeprefix("count")[:-1] + ",)"))
    except (ValueError, SyntaxError):
        return []


class Decoder:
    """`outside` takes the keys that the encoder's has given. Tensors are put on `device`.

    A dict that is updated in place keeps the items whose keys `stays` accepts, and an object
    the attributes that `given` has for its class.
    """

    def __init__(
        self,
        graph: Graph,
        classes: Classes,
        device: torch.device,
        outside: Callable[[Any], Any],
        stays: Callable[[Any], bool] = lambda _: False,
        given: Mapping[type, set[str]] | None = None,
    ) -> None:
        self._stays, self._given = stays, given or {}
        self._graph, self._classes, self._device, self._outside = graph, classes, device, outside
        self._values: dict[int, Any] = {}
        self._reused: set[int] = set()
        self._storages: dict[tuple[int, bool], torch.UntypedStorage] = {}

    def decode(self, value: Any, present: Any = MISSING) -> Any:
        """`present` is what is in the value's place now."""
        if type(value) is not list:
            return value
        number = value[0]
        if number not in self._values:
            node = self._graph.nodes[number]
            self._values[number] = self._build(number, node, node["kind"], present)
        result = self._values[number]
        return present if result is MISSING else result

    def items(self, value: Any, present: dict[str, Any], without: set[str]) -> dict[str, Any]:
        """Those of a dict with names as keys, which itself is not updated."""
        pairs = [pair for pair in self._graph.nodes[value[0]]["items"] if pair[0] not in without]
        return self._items({"items": pairs}, present)

    def _build(self, number: int, node: Node, kind: str, present: Any) -> Any:
        if kind == "outside":
            return self._outside(node["key"])
        if kind in ("tensor", "parameter"):
            return self._tensor(node, present)
        if kind in _SEQUENCES:
            return self._sequence(number, node, present)
        if kind == "dict":
            return self._mapping(number, node, present)
        if kind == "object":
            return self._object(number, node, present)
        if kind == "generator":
            return self._generator(node, present)
        if kind == "count":
            return itertools.count(*node["items"])
        if kind == "enum":
            return self._classes.find(node["class"], enum.Enum).__members__[node["name"]]
        if kind == "subclass":
            subclass = self._classes.find(node["class"], torch.Tensor)
            return subclass.__tensor_unflatten__(*self.decode(node["parts"]))
        if kind == "sparse":
            return self.decode(node["dense"]).to_sparse()
        return complex(*node["items"]) if kind == "complex" else MISSING

    def _claim(self, present: Any, fits: bool) -> bool:
        """Whether `present` is to be updated in place. It can stand for one node only."""
        if not fits or id(present) in self._reused:
            return False
        self._reused.add(id(present))
        return True

    def _generator(self, node: Node, present: Any) -> Any:
        state = self.decode(node["state"])
        if not self._claim(present, random_state.kind_of(present) == node["of"]):
            present = random_state.create(node["of"], state)
        random_state.set_state(present, state)
        return present

    def _tensor(self, node: Node, present: Any) -> Any:
        key = node["storage"], node["on_device"]
        if key not in self._storages:
            raw = self._graph.storages[node["storage"]]
            self._storages[key] = raw.to(self._device if key[1] else "cpu").untyped_storage()
        storage, (offset, shape, stride) = self._storages[key], node["view"]
        tensor = torch.empty(0, dtype=node["dtype"], device=storage.device)
        tensor = tensor.set_(storage).as_strided(shape, stride, offset)
        if node["kind"] == "tensor" and not node["requires_grad"]:
            return tensor
        # A module or an inner optimizer trains it, and knows it by its identity.
        is_own = torch.is_tensor(present) and not find_handle(id(present))
        if self._claim(present, is_own and present.shape == tensor.shape):
            present.detach().copy_(tensor)
            return present
        return nn.Parameter(tensor, node["requires_grad"])

    def _sequence(self, number: int, node: Node, present: Any) -> Any:
        kind, count = _SEQUENCES[node["kind"]], len(node["items"])
        old = list(present) if isinstance(present, list | tuple | collections.deque) else []
        if kind is list:
            self._values[number] = present if self._claim(present, type(present) is list) else []
        pairs = zip(node["items"], old + [MISSING] * count, strict=False)
        items = [item for pair in pairs if (item := self.decode(*pair)) is not MISSING]
        if kind is list:
            self._values[number][:] = items
            return self._values[number]
        if "class" in node:
            return tuple.__new__(self._classes.find(node["class"], tuple), items)
        return collections.deque(items, node["maxlen"]) if "maxlen" in node else kind(items)

    def _items(self, node: Node, present: dict[Any, Any]) -> dict[Any, Any]:
        keys = list(present)
        found = {}
        for place, (stored_key, stored) in enumerate(node["items"]):
            # Only its place tells which tensor of the optimizer's own is meant.
            is_node = type(stored_key) is list and place < len(keys)
            is_own = is_node and self._graph.nodes[stored_key[0]]["kind"] == "parameter"
            key = self.decode(stored_key, keys[place] if is_own else MISSING)
            if key is not MISSING:
                found[key] = self.decode(stored, present.get(key, MISSING))
        return {key: item for key, item in found.items() if item is not MISSING}

    def _mapping(self, number: int, node: Node, present: Any) -> Any:
        old = dict(present) if isinstance(present, dict) else {}
        if self._claim(present, name_of(type(present)) == node["class"]):
            mapping = present
        else:
            plain = (kind for kind in _PLAIN_MAPPINGS if name_of(kind) == node["class"])
            kind: Any = next(plain, None) or self._classes.find(node["class"], dict)
            mapping = dict.__new__(kind)
            if "factory" in node:
                mapping.default_factory = _FACTORIES.get(node["factory"])
        self._values[number] = mapping
        # A scheduler that is not in the checkpoint still needs the rate that it began with.
        stay = (*_MEMBERS, "initial_lr") if "group" in node else ()
        items = {key: old[key] for key in stay if key in old} | self._items(node, old)
        items |= {key: item for key, item in old.items() if self._stays(key)}
        mapping.clear()
        for key, item in items.items():
            mapping[key] = item
        return mapping

    def _object(self, number: int, node: Node, present: Any) -> Any:
        if not self._claim(present, name_of(type(present)) == node["class"]):
            kind: Any = self._classes.find(node["class"])
            present = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        self._values[number] = present
        check_names(present, node)
        values = self._items(node, attributes(present))
        set_attributes(present, values, self._given.get(type(present), set()))
        return present
