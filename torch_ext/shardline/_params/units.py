"""Divides a model into units: the weights that are gathered together, for one layer's run."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Iterator

from torch import nn

from shardline._options import Leaves

# The unit of all that is in no layer, such as the embeddings and the head.
ROOT = -1
# The attribute of a module that the user has made a unit.
LEAF = "_z3_leaf"
# The attribute of the parameters inside such a module.
LEAF_PARENT = "_in_z3_leaf"

# Below these numbers of elements, dividing a layer or the root would save too little to matter.
_SMALL_LAYER = 2**24
_SMALL_ROOT = 2**22
# The root has room for an embedding, a head as large, and what lies around them.
_ROOT_WEIGHTS = 2.25


@dataclasses.dataclass(frozen=True)
class UnitMap:
    """Units have ROOT or a positive number. Both tables are by `id`."""

    of_params: dict[int, int]
    # The units that must be held while a module runs.
    of_modules: dict[int, tuple[int, ...]]
    # The modules that contain all layers, and those that are outside them and contain none.
    whole: set[int]
    loose: set[int]


def mark_leaves(model: nn.Module, leaves: Leaves) -> None:
    """Marks the modules that the options name, and the parameters inside all marked modules."""
    for module in leaf_modules(model, leaves).values():
        vars(module)[LEAF] = True
        for param in module.parameters():
            vars(param)[LEAF_PARENT] = True


def leaf_modules(model: nn.Module, leaves: Leaves) -> dict[str, nn.Module]:
    """By their names."""
    found = {}
    kinds = set(map(type, model.modules()))
    named = {kind for kind in kinds if names_class(leaves.classes, kind)}
    for name, module in model.named_modules(remove_duplicate=False):
        by_name = name in leaves.names or name.endswith(leaves.name_suffixes)
        if by_name or vars(module).get(LEAF) or type(module) in named:
            found[name] = module
    return found


def find_units(model: nn.Module, leaves: Leaves) -> UnitMap:
    """A layer is the outermost module that is one of these:

    - a leaf module, or of a class in a transformers model's `_no_split_modules`;
    - an item of a ModuleList, or of a Sequential that is large or the model itself, unless it is a
      large part of the model and has such a list inside;
    - if the root would be large, any other module but the head, and then any single weight.

    A weight that is in two layers, or also outside them, belongs to the root.
    """
    finder = _Finder(model, leaves)
    placing = _Placing(finder.layers())
    placing.place(model, ROOT)
    if not finder.is_one_leaf:
        placing.relieve_root(model)
    units = UnitMap(placing.of_params, {}, set(), set())
    every = placing.units_within(model) - {ROOT}
    for module in model.modules():
        if not (within := placing.units_within(module)):
            continue
        in_layer = placing.homes[id(module)] != ROOT
        units.of_modules[id(module)] = tuple(sorted(within)) if in_layer else (ROOT,)
        if module is model or (every and not in_layer and every <= within):
            units.whole.add(id(module))
        elif within == {ROOT}:
            units.loose.add(id(module))
    return units


class _Placing:
    """Its tables are by `id`."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self._numbers = {id(layer): number for number, layer in enumerate(layers, 1)}
        self._within: dict[int, frozenset[int]] = {}
        self.homes: dict[int, int] = {}
        self.of_params: dict[int, int] = {}

    def place(self, module: nn.Module, home: int) -> None:
        home = self._numbers.get(id(module), home)
        if self.homes.get(id(module)) in (home, ROOT):
            return
        home = self.homes[id(module)] = ROOT if id(module) in self.homes else home
        for param in module.parameters(recurse=False):
            known = self.of_params.get(id(param), home)
            self.of_params[id(param)] = home if known == home else ROOT
        for child in module.children():
            self.place(child, home)

    def relieve_root(self, model: nn.Module) -> None:
        """No module holds a unit of a single weight, so each operator gathers it."""
        root = [param for param in model.parameters() if self.of_params[id(param)] == ROOT]
        if (excess := _excess(root)) <= 0:
            return
        named = model.named_parameters(remove_duplicate=False)
        heads = {id(param) for name, param in named if _is_head(name)}
        for number, param in enumerate(root[:-1], len(self._numbers) + 1):
            if excess > 0 and id(param) not in heads:
                self.of_params[id(param)] = number
                excess -= param.numel()

    def units_within(self, module: nn.Module) -> frozenset[int]:
        if id(module) not in self._within:
            own = frozenset(self.of_params[id(param)] for param in module.parameters(recurse=False))
            self._within[id(module)] = own.union(*map(self.units_within, module.children()))
        return self._within[id(module)]


def names_class(names: Iterable[object], kind: type) -> bool:
    """Whether `names` has the name of the class or of a base, with or without its module."""
    known = ((base.__name__, f"{base.__module__}.{base.__qualname__}") for base in kind.__mro__)
    return any(name in names for pair in known for name in pair)


class _Finder:
    def __init__(self, model: nn.Module, leaves: Leaves) -> None:
        self._model = model
        self._large = max(_size(model) // 4, _SMALL_LAYER)
        self._chosen = set(map(id, leaf_modules(model, leaves).values()))
        self.is_one_leaf = id(model) in self._chosen
        lists = (getattr(module, "_no_split_modules", None) for module in model.modules())
        unsplit = {name for names in lists for name in names or ()}
        self._chosen |= {id(m) for m in model.modules() if type(m).__name__ in unsplit}
        self._layers: dict[int, nn.Module] = {}

    def layers(self) -> list[nn.Module]:
        if not self.is_one_leaf:
            self._search(self._model)
            self._relieve_root()
        return [module for module in self._model.modules() if id(module) in self._layers]

    def _is_list(self, module: nn.Module) -> bool:
        if isinstance(module, nn.Sequential):
            return module is self._model or _size(module) > _SMALL_ROOT
        return isinstance(module, nn.ModuleList)

    def _search(self, parent: nn.Module) -> None:
        is_list = self._is_list(parent)
        for child in parent.children():
            is_item = is_list and _runs(child) and not self._is_stack(child)
            if is_item or id(child) in self._chosen:
                self._layers[id(child)] = child
            else:
                self._search(child)

    def _is_stack(self, module: nn.Module) -> bool:
        return _size(module) > self._large and any(map(self._is_list, module.modules()))

    def _relieve_root(self) -> None:
        inside = {id(param) for layer in self._layers.values() for param in layer.parameters()}
        excess = _excess([param for param in self._model.parameters() if id(param) not in inside])
        for name, module in list(self._loose_parts("", self._model))[:-1] if excess > 0 else ():
            if excess > 0 and not _is_head(name):
                self._layers[id(module)] = module
                excess -= _size(module)

    def _loose_parts(self, name: str, parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        """The modules outside the layers that could become one."""
        for key, child in parent.named_children():
            if id(child) in self._layers or not (size := _size(child)):
                continue
            has_layers = any(id(module) in self._layers for module in child.modules())
            divides = size > self._large and next(child.children(), None) is not None
            if has_layers or divides or not _runs(child):
                yield from self._loose_parts(f"{name}.{key}", child)
            else:
                yield f"{name}.{key}", child


def _excess(root: list[nn.Parameter]) -> float:
    sizes = [param.numel() for param in root]
    return sum(sizes) - max(_ROOT_WEIGHTS * max(sizes, default=0), _SMALL_ROOT)


def _is_head(name: str) -> bool:
    return "head" in re.split("[._]", name)


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _runs(module: nn.Module) -> bool:
    """A list has no `forward`."""
    return inspect.getattr_static(module, "forward") is not nn.Module.forward
