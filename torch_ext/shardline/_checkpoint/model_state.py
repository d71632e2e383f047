"""Sorts a model's `state_dict` into what the engine holds and the rest."""

import dataclasses
import json
from typing import Any

import torch
from torch import nn

from shardline._checkpoint.open_checkpoint import DTYPE_NAMES
from shardline._params.handle import ParamHandle


@dataclasses.dataclass
class ModelState:
    """Names are the keys of the `state_dict`, without what torch.compile adds to them."""

    handles: dict[str, ParamHandle]
    # For each further name of a parameter, its first.
    ties: dict[str, str]
    buffers: dict[str, torch.Tensor]
    # What safetensors cannot hold, such as a module's extra state.
    others: dict[str, Any]
    _keys: dict[str, str]
    _metadata: Any

    @classmethod
    def of(cls, model: nn.Module, handles: list[ParamHandle]) -> "ModelState":
        entries = model.state_dict(keep_vars=True)
        state = cls({}, {}, {}, {}, {}, getattr(entries, "_metadata", None))
        by_param = {id(handle.param): handle for handle in handles}
        names: dict[ParamHandle, str] = {}
        for key, value in entries.items():
            state._keys[name := plain_name(key)] = key
            if handle := by_param.get(id(value)):
                if names.setdefault(handle, name) != name:
                    state.ties[name] = names[handle]
            elif _is_array(value) and not key.endswith("_extra_state"):
                state.buffers[name] = value
            else:
                state.others[name] = value
        state.handles = {names.get(handle, plain_name(handle.name)): handle for handle in handles}
        for name in state.handles:  # A hook may have put a copy in the parameter's place.
            state.buffers.pop(name, None)
        return state

    def without_frozen(self) -> "ModelState":
        handles = {
            name: handle for name, handle in self.handles.items() if handle.param.requires_grad
        }
        ties = {name: first for name, first in self.ties.items() if first in handles}
        buffers = {n: b for n, b in self.buffers.items() if not isinstance(b, nn.Parameter)}
        return dataclasses.replace(self, handles=handles, ties=ties, buffers=buffers)

    def shapes(self) -> dict[str, list[int]]:
        """Under all names."""
        shapes = {name: list(value.shape) for name, value in (self.handles | self.buffers).items()}
        return shapes | {name: shapes[first] for name, first in self.ties.items()}

    def load_rest(self, model: nn.Module, values: dict[str, Any]) -> None:
        """Through `load_state_dict`, so that the modules' own ways of loading apply."""
        entries = _Entries({self._keys[name]: value for name, value in values.items()})
        entries._metadata = self._metadata
        if entries:
            model.load_state_dict(entries, strict=False)


class _Entries(dict[str, Any]):
    _metadata: Any


def plain_name(key: str) -> str:
    return ".".join(part for part in key.split(".") if part != "_orig_mod")


def _is_array(value: Any) -> bool:
    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return dense and value.dtype in DTYPE_NAMES


def transformers_config(model: nn.Module) -> dict[str, Any] | None:
    """What `from_pretrained` needs beside the weights, if this is such a model."""
    model = getattr(model, "_orig_mod", model)
    if not any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__):
        return None
    config: Any = model.config
    return dict(json.loads(config.to_json_string()), architectures=[type(model).__name__])


def generation_config(model: nn.Module) -> dict[str, Any] | None:
    config = getattr(getattr(model, "_orig_mod", model), "generation_config", None)
    if config is None or transformers_config(model) is None:
        return None
    return dict(json.loads(config.to_json_string()))
