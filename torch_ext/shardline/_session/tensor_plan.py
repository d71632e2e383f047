"""Splits a model of transformers that is already built by its own `tp_plan`.

transformers does that only while it loads a model: it applies the plan to empty weights, and then
fills each rank's shard. The same steps follow here, with the built model's values.
"""

import functools
import importlib
import math
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardline._job.groups import group_of
from shardline._params.handle import find_handle
from shardline._params.parts import region_of
from shardline._params.tensors import is_distributed, users_attributes


class TensorPlan:
    """Raises ValueError for a model that cannot be split over `size` ranks, and changes nothing."""

    def __init__(self, model: Any, size: int) -> None:
        kind = type(model).__name__
        if not getattr(model, "_tp_plan", None) or hasattr(model, "peft_config"):
            raise ValueError(
                f"only a model of transformers that has a `tp_plan` and no adapters is split for "
                f"you, which the {kind} is not. Call torch's parallelize_module on it yourself"
            )
        if not hasattr(model, "_resolve_parallel_plans"):
            version = importlib.import_module("transformers").__version__
            raise ValueError(
                f"transformers {version} applies its `tp_plan` only while it loads a model. Pass "
                'tp_plan="auto" to from_pretrained, or use transformers 5.27'
            )
        for name, param in model.named_parameters():
            handle = find_handle(id(param))
            if param.is_meta or not param.is_floating_point() or (handle and handle.owner()):
                raise ValueError(
                    f"cannot split {name!r}, which is on the meta device, is quantized or belongs "
                    "to another engine"
                )
        config = importlib.import_module("transformers.distributed").DistributedConfig(tp_size=size)
        self._model, self._styles = model, model._resolve_parallel_plans(config)[0]
        self._check_heads(size)
        self._check_ties()

    def _check_heads(self, size: int) -> None:
        config = self._model.config.get_text_config()
        for key, layer in (("num_attention_heads", "q_proj"), ("num_key_value_heads", "k_proj")):
            styles = {style for name, style in self._styles.items() if name.endswith(layer)}
            heads = getattr(config, key, None)
            if "colwise" in styles and isinstance(heads, int) and heads % size:
                raise ValueError(f"{size} tensor ranks cannot share the model's {key} of {heads}")

    def _check_ties(self) -> None:
        firsts: dict[int, str] = {}
        for name, param in self._model.named_parameters(remove_duplicate=False):
            first = firsts.setdefault(id(param), name)
            if (first in self._styles) != (name in self._styles):
                raise ValueError(
                    f"{name!r} is tied to {first!r}, but the `tp_plan` splits only one"
                )

    def apply(self, job_ranks: tuple[int, ...], device: torch.device) -> dict[int, nn.Parameter]:
        """Collective over `job_ranks`. Returns the new parameters by the `id` of the old ones.

        The first rank's values win. The local tensors stay on the device that the model is on.
        """
        model, meshes = self._model, _Meshes(job_ranks, device.type)
        old = dict(model.named_parameters(remove_duplicate=False))
        for name, param in old.items():
            _set(
                model,
                name,
                nn.Parameter(torch.empty(param.shape, dtype=param.dtype, device="meta")),
            )
        model._mesh_manager = meshes
        try:
            styles = importlib.import_module("transformers.distributed.tensor_parallel")
            styles.apply_tensor_parallelism(model, meshes.tensor, self._styles)
            planned = dict(model.named_parameters())
        finally:
            del model._mesh_manager
            for name, param in old.items():
                _set(model, name, param)
        new: dict[int, nn.Parameter] = {}
        for name, param in old.items():
            if is_distributed(planned[name]):
                if id(param) not in new:
                    new[id(param)] = _filled(planned[name], param, meshes.tensor, device)
                _set(model, name, new[id(param)])
        for module in model.modules():
            if "forward" in vars(module):
                vars(module)["_shardline_no_copy"] = _NoCopy()
        return new


class _NoCopy:
    """transformers' `forward` is a closure over the split layer, which a copy would go on using."""

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise TypeError(
            "a copy of a model that transformers' plan has split would compute with the original's "
            "weights. Copy the model before it is split, and split each"
        )


def _set(model: nn.Module, name: str, param: nn.Parameter) -> None:
    """Past the hooks of `zero.Init`."""
    path, _, key = name.rpartition(".")
    model.get_submodule(path)._parameters[key] = param


def _filled(planned: Any, old: nn.Parameter, mesh: DeviceMesh, device: torch.device) -> Any:
    whole = old.detach().clone().to(device).contiguous()
    dist.broadcast(whole, group=mesh.get_group(), group_src=0)
    region = region_of(planned)
    local = (region.cut(whole) if region else whole).to(old.device, copy=True).contiguous()
    param = nn.Parameter(
        type(planned)(local, planned._spec, requires_grad=False), old.requires_grad
    )
    vars(param).update(users_attributes(old))
    return param


class _Meshes:
    """Stands in for transformers' manager of meshes, whose new groups take all ranks of the job."""

    def __init__(self, job_ranks: tuple[int, ...], device_type: str) -> None:
        self._ranks, self._device_type = job_ranks, device_type
        group = group_of(job_ranks, device_type)
        self.tensor = DeviceMesh.from_group(group, device_type, mesh_dim_names=("tp",))
        self._unit_mesh = functools.cache(self._make_unit_mesh)

    def get_mesh(self, _names: object) -> DeviceMesh:
        return self.tensor

    def get_unit_mesh(self, heads: int) -> DeviceMesh:
        """Ranks along its second dimension have the same heads."""
        return self._unit_mesh(math.gcd(heads, len(self._ranks)))

    def _make_unit_mesh(self, units: int) -> DeviceMesh:
        grid = torch.tensor(sorted(self._ranks), device="cpu").view(units, -1)
        unit, copy = (grid == dist.get_rank()).nonzero()[0].tolist()
        groups = [
            group_of(line.tolist(), self._device_type) for line in (grid[:, copy], grid[unit])
        ]
        return DeviceMesh.from_group(
            groups, self._device_type, grid, mesh_dim_names=("units", "copies")
        )
