"""Sorts a model's `state_dict` into what the engine holds and the rest."""

import dataclasses
import json
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from shardline._checkpoint.adapters import describe_adapters
from shardline._checkpoint.deferred import Deferral, Deferred, Recipe
from shardline._checkpoint.open_checkpoint import is_array
from shardline._checkpoint.source import CheckpointSource
from shardline._params.handle import ParamHandle
from shardline._params.module_dtypes import uncast_params
from shardline._params.parts import region_of
from shardline._params.region import Region
from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import is_distributed, local_of, memory_of

EXTRA_STATE = "_extra_state"


@dataclasses.dataclass
class ModelState:
    """Names are the keys of the `state_dict`, without what torch.compile adds to them."""

    # The key of each entry, in the order of the `state_dict`.
    keys: dict[str, str] = dataclasses.field(default_factory=dict)
    # The engine's parameters. One that is no entry goes by a name that is not in `keys`, and
    # one that is tied to an earlier pipeline stage's goes by its name there.
    handles: dict[str, ParamHandle] = dataclasses.field(default_factory=dict)
    # For each further entry of a parameter, its first.
    ties: dict[str, str] = dataclasses.field(default_factory=dict)
    # Entries that a module computes from weights. Running a recipe is collective.
    derived: dict[str, Recipe] = dataclasses.field(default_factory=dict)
    buffers: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    # For the tensors in those fields of which this rank has only a part, which part that is.
    regions: dict[str, Region] = dataclasses.field(default_factory=dict)
    # What safetensors cannot hold, and the modules' extra state.
    others: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Each module's version and the like, by its name.
    metadata: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The engine's parameters under all the names that `named_parameters` gives them.
    attributes: dict[str, ParamHandle] = dataclasses.field(default_factory=dict)
    # The entries that are parameters which cannot train, and the entries that no export may cast.
    untrainable: set[str] = dataclasses.field(default_factory=set)
    uncast: set[str] = dataclasses.field(default_factory=set)
    # As `describe_adapters` gives them.
    adapters: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_source(
        cls,
        source: CheckpointSource,
        module: nn.Module | None = None,
        given: Mapping[str, Any] | None = None,
    ) -> "ModelState":
        """Collective, since the modules may read their weights, and even write them.

        It may be of a `module` within the model, and of a `state_dict` that the user has `given`.
        """
        source.write_guard.check()
        state = cls._of(source.model if module is None else module, source.handles, given)
        source.write_guard.check()
        return state

    @classmethod
    def _of(
        cls, model: nn.Module, handles: list[ParamHandle], given: Mapping[str, Any] | None
    ) -> "ModelState":
        by_memory = {memory_of(handle.param): handle for handle in handles}

        def origin_of(tensor: torch.Tensor) -> ParamHandle | None:
            handle = by_memory.get(memory_of(tensor))
            return None if handle is None or handle.contexts else handle  # One rank may be alone.

        state, deferral = cls(), Deferral(origin_of)
        with deferral.running():
            entries = model.state_dict() if given is None else given
            with torch._C.DisableTorchFunction():  # Our look at a storage is no use of its values.
                state._sort(model, entries, handles, deferral)
            del entries
        for name, value in state.others.items():
            if pytree.tree_any(lambda leaf: isinstance(leaf, ShardedTensor), value):
                state.others[name] = pytree.tree_map_only(ShardedTensor, torch.clone, value)
        state._name_the_rest(model, [handle for handle in handles if not handle.opaque])
        state.adapters = describe_adapters(model, state.keys)
        return state

    def _sort(
        self, model: nn.Module, entries: Any, handles: list[ParamHandle], deferral: Deferral
    ) -> None:
        params = {identity(param): param for param in model.parameters()}
        by_param, uncast = {id(handle.param): handle for handle in handles}, uncast_params(model)
        names: dict[ParamHandle, str] = {}
        for key, value in entries.items():
            self.keys[name := plain_name(key)] = key
            is_plain = is_array(value) and not isinstance(value, Deferred)
            param = params.get(identity(value)) if is_plain else None
            if param is not None and id(param) in uncast and not param.requires_grad:
                self.uncast.add(name)
            handle = by_param.get(id(param))
            # A checkpoint has an opaque weight as a plain entry, whether or not it was sharded.
            if handle and not handle.opaque:
                if names.setdefault(handle, name) != name:
                    self.ties[name] = names[handle]
                continue
            if not is_array(value) or key.endswith(EXTRA_STATE):
                self.others[name] = value
                continue
            if region := handle.region if handle else region_of(value):
                self.regions[name] = region
            if recipe := deferral.recipe_of(value := local_of(value)):
                self.derived[name] = recipe
            else:
                self.buffers[name] = value
            if param is not None:
                self.untrainable.add(name)
        self.handles = {name: handle for handle, name in names.items()}
        self.metadata = {plain_name(k): v for k, v in getattr(entries, "_metadata", {}).items()}

    def _name_the_rest(self, model: nn.Module, handles: list[ParamHandle]) -> None:
        by_param = {id(handle.param): handle for handle in handles}
        names = {handle: name for name, handle in self.handles.items()}
        for key, param in model.named_parameters(remove_duplicate=False):
            if handle := by_param.get(id(param)):
                self.attributes[name := plain_name(key)] = handle
                names.setdefault(handle, f"{name}#parameter" if name in self.keys else name)
        for handle in (handle for handle in handles if handle in names):
            if handle.tied_to is not None:
                self._tie(names[handle], first := plain_name(handle.tied_to))
                names[handle] = first
            if handle.region is not None:
                self.regions[names[handle]] = handle.region
        self.handles = {}
        for handle in (handle for handle in handles if handle in names):
            if self.handles.setdefault(names[handle], handle) is not handle:
                raise name_clash(names[handle])

    def _tie(self, own: str, first: str) -> None:
        """Makes the entries of the weight that is stored as `own` further names of `first`."""
        entries = [name for name in self.keys if self.ties.get(name, name) == own]
        self.ties |= dict.fromkeys(entries, first)
        self.ties.pop(first, None)

    def compute(self, name: str) -> torch.Tensor:
        """Collective. A derived entry. An operator on a DTensor gives the whole result."""
        value: Any = self.derived[name].run()
        return value.full_tensor() if is_distributed(value) else value  # type: ignore[no-any-return]

    def entries(self) -> "ModelState":
        """Only what the `state_dict` has."""
        handles = {name: handle for name, handle in self.handles.items() if name in self.keys}
        return dataclasses.replace(self, handles=handles)

    def to_save(self, trained: Container[ParamHandle], exclude_frozen: bool) -> "ModelState":
        """A parameter that trains, or once did, stays whatever the `state_dict` does with it.

        So does all that is in a PEFT adapter's file, since the base model cannot supply it.
        """
        needed = {name for one in self.adapters.values() for name in one["entries"].values()}
        left_out = self.frozen(trained) - needed - {self.ties.get(name) for name in needed}
        if not exclude_frozen:
            left_out -= self.keys.keys()

        def kept(items: dict[str, Any]) -> Any:
            return {name: item for name, item in items.items() if name not in left_out}

        fields = ("keys", "handles", "ties", "derived", "buffers")
        return dataclasses.replace(self, **{name: kept(getattr(self, name)) for name in fields})

    def frozen(self, trained: Container[ParamHandle]) -> set[str]:
        """The names of the parameters that have never trained, and of what is made of only them."""
        idle = {h for h in self.handles.values() if not h.param.requires_grad and h not in trained}
        names = {name for name, handle in self.handles.items() if handle in idle}
        names |= {name for name, first in self.ties.items() if first in names}
        names |= {n for n, r in self.derived.items() if r.origins and r.origins <= idle}
        return names | self.untrainable


def name_clash(name: str) -> ValueError:
    return ValueError(
        f"two pipeline stages have different weights under the name {name!r}, so a checkpoint "
        "cannot tell them apart. Keep the whole model's names in each stage: slice the Sequential, "
        "use a ModuleDict, or set the other stages' layers to None"
    )


def identity(tensor: torch.Tensor) -> Any:
    """It is the same for a tensor and its `detach()`."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return memory_of(tensor), tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def plain_name(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def transformers_configs(model: nn.Module) -> dict[str, Any]:
    """What `from_pretrained` needs beside the weights. Other models have no configs."""
    model = getattr(model, "_orig_mod", model)
    configs: dict[str, Any] = {"transformers_config": None, "generation_config": None}
    configs["wraps_transformers"] = any(map(_is_transformers_model, model.modules()))
    if _is_transformers_model(model):
        own: Any = model.config
        names = {"architectures": [type(model).__name__]}
        configs["transformers_config"] = json.loads(own.to_json_string()) | names
        if (generation := getattr(model, "generation_config", None)) is not None:
            configs["generation_config"] = json.loads(generation.to_json_string())
    return configs


def _is_transformers_model(model: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
