"""Gives a model the `state_dict` of a checkpoint, as its own `load_state_dict` would take it.

Where a module loads in torch's usual way, the outcome is known beforehand. A misfit is refused
before anything changes, and each rank reads only its shards. Any other module gets whole entries,
which are read as it uses them, and what it writes into its parameters counts.
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardline._checkpoint.deferred import Recipe
from shardline._checkpoint.model_state import EXTRA_STATE, ModelState, plain_name
from shardline._checkpoint.module_loading import (
    Loading,
    is_usual,
    loads_itself,
    takes_extra_state,
    usual_targets,
)
from shardline._checkpoint.open_checkpoint import WEIGHT
from shardline._checkpoint.saved_model import SavedModel
from shardline._params.handle import ParamHandle
from shardline._params.tensors import is_distributed

_MOST_LISTED = 20


class ModelLoad:
    """Raises ValueError for a checkpoint that is certainly of another model.

    `custom` is the user's replacement of `load_state_dict`. The names in `elsewhere` are left to
    the other pipeline stages.
    """

    def __init__(
        self,
        module: nn.Module,
        model: ModelState,
        saved: SavedModel,
        strict: bool,
        custom: Callable[..., Any] | None,
        elsewhere: set[str],
    ) -> None:
        self._module, self._model, self._saved = module, model, saved
        self.is_strict, self._custom = strict and custom is None, custom
        self._own_loaders = {""} if custom else loads_itself(module)
        self._targets = _targets(module)
        # A weight that is cut by hand looks like its local tensor, and is stored whole.
        regions = {n: h.region for n, h in model.attributes.items() if h.region} | model.regions
        self._targets |= {n: list(r.shape) for n, r in regions.items() if n in self._targets}
        targets = {plain_name(key): tensor for key, tensor in usual_targets(module).items()}
        self._cut = {n: r for n, r in regions.items() if not is_distributed(targets.get(n))}
        self._entries = {n: array for n, array in saved.entries.items() if n not in elsewhere}
        self.serves_other_stages = len(self._entries) < len(saved.entries)
        # For each parameter, the array that has its value and goes with its optimizer's state.
        self.arrays: dict[ParamHandle, str] = {}
        # The parameters whose weights the engine reads from those arrays by itself.
        self.direct: set[ParamHandle] = set()
        self._written: set[ParamHandle] = set()
        # Entries that the checkpoint lacks, which the modules compute from the direct parameters.
        self._remade: dict[str, Recipe] = {}
        self._names: dict[ParamHandle, list[str]] = collections.defaultdict(list)
        for name, handle in model.attributes.items():
            self._names[handle].append(name)
        stored = set(saved.parameters.values())
        for name, handle in model.handles.items():
            self._find(handle, name, stored)
        if custom is None:
            self._refuse_misfit()

    def has(self, handle: ParamHandle) -> bool:
        """Whether the checkpoint has anything for the parameter."""
        listed = any(name in self._saved.entries for name in self._names[handle])
        return handle in self.arrays or listed or self.excludes(handle)

    def excludes(self, handle: ParamHandle) -> bool:
        return not self._saved.excluded.isdisjoint(self._names[handle])

    def is_settled(self, handle: ParamHandle) -> bool:
        """If not, only `run` can tell which array a module loads into the parameter."""
        return handle in self.arrays or all(map(self._is_usual, self._names[handle]))

    def _is_usual(self, name: str) -> bool:
        return is_usual(name, self._own_loaders)

    def _find(self, handle: ParamHandle, entry: str, stored: set[str]) -> None:
        saved, names, shape = self._saved, self._names[handle], _whole_shape(handle)
        found = [saved.parameters.get(name) for name in names]
        found += [saved.entries.get(name) for name in (*names, entry)]
        array = next((name for name in found if name in stored), None)
        if array is None or saved.checkpoint.weights[array].shape != shape:
            return
        self.arrays[handle] = array
        if not saved.lists_entries and entry not in self._model.keys:
            self._entries.pop(array, None)  # It is the parameter, and not the module's entry.
            if array in self._model.derived and not self._is_usual(array):
                self._remade[array] = self._model.derived[array]
        sources = {self._entries[name] for name in names if name in self._entries}
        if array not in sources or (sources == {array} and all(map(self._is_usual, names))):
            self.direct.add(handle)
        for name in filter(self._is_usual, names):
            if name in self._entries and name in self._model.derived and saved.shape(name) != shape:
                del self._entries[name]  # The module reshapes it, and has no way back.

    def _refuse_misfit(self) -> None:
        targets = {name: shape for name, shape in self._targets.items() if self._is_usual(name)}
        entries = dict.fromkeys(filter(self._is_usual, self._entries))
        differences = [
            f"{name} is {self._saved.shape(name)} there and {shape} here"
            for name, shape in targets.items()
            if name in entries and shape not in (None, self._saved.shape(name))
        ]
        if self.is_strict:
            missing, unexpected = targets.keys() - entries, entries.keys() - targets
            differences += self._describe(*self._significant(sorted(missing), sorted(unexpected)))
            differences += [
                f"{name} is tied to {first} only in the model"
                for name, first in self._model.ties.items()
                if name in entries and first in self._saved.entries and self._is_usual(first)
                if self._entries[name] != self._saved.entries[first]
            ]
        if differences:
            raise self._misfit(differences)

    def _significant(
        self, missing: Iterable[str], unexpected: Iterable[str]
    ) -> tuple[list[str], list[str]]:
        """Of the names that torch would complain of, those that mean another model or a loss."""
        model, loaded = self._model, self.direct | self._written
        missing = [name for name in missing if name not in self._saved.excluded]
        missing = [name for name in missing if model.attributes.get(name) not in loaded]
        taken = {self.arrays[handle] for handle in self.direct}
        unexpected = [
            name
            for name in unexpected
            if not (name in model.keys and self._entries.get(name) in taken)
        ]

        def is_never_saved(name: str) -> bool:
            trains = name in model.attributes and model.attributes[name].param.requires_grad
            return name not in model.keys and not trains

        # A module may drop an entry, or add one that it never loads. Both may mean a new name.
        if any(map(is_never_saved, missing)) and any(name in model.keys for name in unexpected):
            return missing, unexpected
        return (
            [name for name in missing if not is_never_saved(name)],
            [name for name in unexpected if name not in model.keys],
        )

    def _describe(self, missing: list[str], unexpected: list[str]) -> list[str]:
        def line(name: str, shape: list[int] | None, where: str) -> str:
            return f"{name}{'' if shape is None else f' {shape}'} is only in the {where}"

        shapes = {name: self._saved.shape(name) for name in unexpected if name in self._entries}
        return [
            *(line(name, self._targets.get(name), "model") for name in missing),
            *(line(name, shapes.get(name), "checkpoint") for name in unexpected),
        ]

    def _misfit(self, differences: list[str]) -> ValueError:
        if (more := len(differences) - _MOST_LISTED) > 0:
            differences[_MOST_LISTED:] = [f"and {more} more"]
        title = f"{self._saved.checkpoint.path!r} is of another model:"
        return ValueError("\n  ".join([title, *differences]))

    def run(self) -> dict[ParamHandle, str]:
        """Collective, after the engine has read the direct parameters.

        Returns the parameters that a module has loaded from another parameter's array, with that.
        """
        loading = Loading(self._module, self._model.keys, self._model.handles.values())
        self._written = loading.written
        # torch's loading takes long over many entries, and without hooks nobody sees these.
        needed = (name for name in self._entries if self._own_loaders or not self._is_done(name))
        entries = {name: self._value(name, loading) for name in needed} | self._remade
        metadata = self._model.metadata if self._saved.metadata is None else self._saved.metadata
        if self._custom is not None:
            loading.call(lambda src: self._custom(src=src, dst=self._module), entries, metadata)  # type: ignore[misc]
            return {}
        # An override may hand `strict` to a module that knows nothing of what was excluded.
        lenient = not self.is_strict or bool(self._saved.excluded)
        wrong = loading.load_state_dict(entries, metadata, not lenient, self._significant)
        if wrong is None:  # An override has done without torch's loading.
            unknown = (n for n, h in self._model.attributes.items() if not self.has(h))
            wrong = self._significant(unknown, ())
        if self.is_strict and any(wrong):
            raise self._misfit(self._describe(*wrong))
        stored, weights = set(self._saved.parameters.values()), self._saved.checkpoint.weights
        moved = {
            handle: array
            for handle, array in loading.sources.items()
            if array in stored and array != self.arrays.get(handle)
            if weights[array].shape == _whole_shape(handle)
        }
        self.arrays |= moved
        return moved

    def _value(self, name: str, loading: Loading) -> Any:
        checkpoint, array = self._saved.checkpoint, self._entries[name]
        if array is None:
            return self._saved.others[name]
        region = self._cut.get(name)
        if name in self._model.buffers:
            return checkpoint.read(WEIGHT + array, region=region)
        handle = self._model.handles.get(self._model.ties.get(name, name))
        # A parameter of another precision than it was saved in comes from its master.
        stored = checkpoint.weights[array]
        dtype = handle.dtype if handle and self.arrays.get(handle) == array else stored.dtype
        like = torch.empty(
            region.local_shape if region else stored.shape, dtype=dtype, device="meta"
        )

        def read() -> torch.Tensor:
            whole = checkpoint.whole(array, dtype)
            return region.cut(whole) if region else whole

        recipe = Recipe(read, like, torch.device("cpu"), frozenset([array]))
        if self._is_done(name):
            loading.skip(recipe)
        return recipe

    def _is_done(self, name: str) -> bool:
        """Whether the engine has read the entry into its parameter."""
        handle = self._model.attributes.get(name)
        is_direct = handle in self.direct and self.arrays[handle] == self._entries[name]
        return is_direct and self._is_usual(name)


def _whole_shape(handle: ParamHandle) -> list[int]:
    return list(handle.region.shape if handle.region else handle.shape)


def _targets(module: nn.Module) -> dict[str, list[int] | None]:
    """The names that torch's usual loading looks for, with the shapes of the tensors among them."""
    modules = module.named_modules(remove_duplicate=False)
    extras = [f"{path}.{EXTRA_STATE}" for path, child in modules if takes_extra_state(child)]
    shapes = {plain_name(key): list(tensor.shape) for key, tensor in usual_targets(module).items()}
    return shapes | {plain_name(key.removeprefix(".")): None for key in extras}
