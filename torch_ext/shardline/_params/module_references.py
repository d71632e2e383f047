"""What modules hold of their own parameters, besides the Parameter objects.

Moving a weight into the engine gives its parameter new memory, or a new tensor altogether. These
references would block that or stay behind with the old values, so they are made anew:

- TorchScript keeps the tensor inside a parameter, and not the Python object.
- The older weight norm and spectral norm, and pruning, keep a weight that they have computed.
- A module may keep a view of a weight as an attribute.
"""

import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from shardline._params.sharded_tensor import ShardedTensor
from shardline._params.tensors import is_distributed, memory_of

_FLAT = "_flat_weights"  # A recurrent layer's list of its parameters.


@dataclasses.dataclass(frozen=True)
class _View:
    """An attribute that shares a parameter's memory."""

    param: torch.Tensor
    geometry: tuple[torch.Size, tuple[int, ...], int]
    differentiable: bool

    def rebuild(self) -> torch.Tensor:
        shape, stride, offset = self.geometry
        base = self.param if self.differentiable else self.param.detach()
        with torch.enable_grad():
            return base.as_strided(shape, stride, int(base.storage_offset()) + offset)


def scripted_params(model: nn.Module) -> set[int]:
    """TorchScript's fused kernels read a weight by its address, so these must stay whole."""
    return {id(param) for _, _, params in _script_slots(model) for param in params}


@contextlib.contextmanager
def released_references(model: nn.Module) -> Iterator[None]:
    """Within the block, the model refers to its weights only as Parameter objects.

    TorchScript modules have no parameters there. Computed weights lose their graphs for good,
    which `recompute_weights` or the next forward pass replaces.
    """
    for module, name, _ in _computed_weights(model):
        vars(module)[name] = vars(module)[name].detach()
        if isinstance(module, nn.RNNBase):
            module._flat_weights = [getattr(module, key) for key in module._flat_weights_names]
    slots = list(_script_slots(model))
    _drop_weak_references([p for _, name, params in slots if name == _FLAT for p in params])
    with renewed_views(model):
        for script, name, params in slots:
            _set_slot(script, name, [torch.empty(0)] * len(params))
        try:
            yield
        finally:
            for script, name, params in slots:
                _set_slot(script, name, params)


@contextlib.contextmanager
def renewed_views(model: nn.Module) -> Iterator[None]:
    """The attributes that are views of parameters follow whatever the block does to those."""
    views = _take_views(model)
    try:
        yield
    finally:
        for home, key, value in views:
            is_one = isinstance(value, _View)
            home[key] = _rebuilt(value) if is_one else type(value)(map(_rebuilt, value))


def recompute_weights(model: nn.Module) -> None:
    """Collective. For a parent that reads such a weight before its module has run."""
    for module, name, hook in _computed_weights(model):
        if isinstance(hook, SpectralNorm):  # Calling it would advance its power iteration.
            vars(module)[name] = getattr(module, f"{name}_orig").detach()
        else:
            hook(module, ())


def _script_slots(model: nn.Module) -> Iterator[tuple[Any, str, list[torch.Tensor]]]:
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            script: Any = module._c
            for name, param in module._parameters.items():
                if param is not None:
                    yield script, name, [param]
            if script.hasattr(_FLAT):
                yield script, _FLAT, script.getattr(_FLAT)


def _set_slot(script: Any, name: str, tensors: list[torch.Tensor]) -> None:
    script.setattr(name, tensors if name == _FLAT else tensors[0])


def _drop_weak_references(params: list[torch.Tensor]) -> None:
    """torch keeps the recurrent layer that it has scripted, out of reach, and that has a list."""
    swapped = (param for param in params if isinstance(param, ShardedTensor))
    references = [reference for param in swapped for reference in weakref.getweakrefs(param)]
    dropped = set(map(id, references))
    for holder in gc.get_referrers(*references) if references else ():
        if type(holder) is list and holder is not references:
            holder[:] = [None if id(item) in dropped else item for item in holder]


def _computed_weights(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    for module in model.modules():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
                name = hook._tensor_name if isinstance(hook, BasePruningMethod) else hook.name
                if isinstance(vars(module).get(name), torch.Tensor):
                    yield module, name, hook


def _attributes(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, torch.Tensor]]:
    """The tensors that are attributes, or items of an attribute that is a list or a tuple."""
    for home in map(vars, model.modules()):
        for key, value in home.items():
            for item in value if type(value) in (list, tuple) else [value]:
                if isinstance(item, torch.Tensor) and not isinstance(item, nn.Parameter):
                    yield home, key, item


def _take_views(model: nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Takes the attributes that have views out of their modules, and describes them."""
    params = {memory_of(param): param for param in model.parameters() if _is_simple(param)}

    def described(item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or isinstance(item, nn.Parameter):
            return item
        if nn.parameter.is_lazy(item):
            return item
        param = item._base if isinstance(item._base, nn.Parameter) else params.get(memory_of(item))
        if param is None or not _is_simple(param) or param.dtype != item.dtype:
            return item
        first = int(item.storage_offset() - param.storage_offset())
        last = first + sum((n - 1) * s for n, s in zip(item.shape, item.stride(), strict=True))
        if not 0 <= first <= last < param.numel():
            return item
        return _View(param, (item.shape, item.stride(), first), item.requires_grad)

    found = {(id(h), key): (h, key) for h, key, t in _attributes(model) if described(t) is not t}
    taken = []
    for home, key in found.values():
        value, home[key] = home[key], None
        is_one = isinstance(value, torch.Tensor)
        taken.append(
            (home, key, described(value) if is_one else type(value)(map(described, value)))
        )
    return taken


def _is_simple(param: torch.Tensor) -> bool:
    """Whether its elements lie as they will in the engine."""
    dense = not nn.parameter.is_lazy(param) and param.layout == torch.strided
    return dense and param.is_contiguous() and not is_distributed(param)


def _rebuilt(item: Any) -> Any:
    return item.rebuild() if isinstance(item, _View) else item
