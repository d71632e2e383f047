"""Ties a parameter that is a DTensor to the engine, which knows only its local tensor.

The DTensor stays in the model and the optimizer, and autograd's gradients arrive at it. Its local
tensor is a hidden parameter, which the engine treats as it does a plain one. Gradients and
optimizer state are likewise DTensors, around tensors over the engine's shards.

Importing DTensor is slow, so only a model that has one imports this module.
"""

from typing import Any

import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from shardline._params.region import Region
from shardline._params.tensors import data_of, reattach_hooks


def placed(placements: tuple[Any, ...], value: Any) -> Any:
    """Collective, unless the DTensor has these placements. Sums over the mesh are in fp32."""
    if value is None or value.placements == placements:
        return value
    wide = value.float() if any(each.is_partial() for each in value.placements) else value
    return wide.redistribute(placements=placements).to(value.dtype)


class Distribution:
    """How one parameter lies on its mesh."""

    def __init__(self, param: Any, dtype: torch.dtype, region: Region | None) -> None:
        self.mesh, self.placements, self.shape = param.device_mesh, param.placements, param.shape
        self.param, self._dtype, self._region = param, dtype, region
        self._stride = torch.empty(self.shape, device="meta").stride()
        # The class of its `.grad`, which the session chooses.
        self.gradient_class: type[DTensor] = DTensor

    def from_local(self, local: torch.Tensor) -> torch.Tensor:
        """It has `local` itself inside, and no graph."""
        meta = TensorMeta(self.shape, self._stride, local.dtype)
        spec = DTensorSpec(self.mesh, self.placements, tensor_meta=meta)
        return DTensor(local, spec, requires_grad=False)

    def as_gradient(self, local: torch.Tensor) -> torch.Tensor:
        gradient = self.from_local(local)
        gradient.__class__ = self.gradient_class
        return gradient

    def to_local(self, value: torch.Tensor) -> torch.Tensor:
        """Of a DTensor, which is collective if it lies differently, or of the whole tensor."""
        if not isinstance(value, DTensor):
            cuts = self._region is not None and value.shape == self.shape
            return self._region.cut(value) if self._region and cuts else value
        if value.device_mesh != self.mesh:
            return self.to_local(value.full_tensor())
        local: torch.Tensor = placed(self.placements, value)._local_tensor
        return local.wait() if isinstance(local, AsyncCollectiveTensor) else local

    def put_inside(self, local: torch.Tensor) -> None:
        """Makes `local` the parameter's local tensor. The DTensor follows it, as a view would."""
        param = self.param
        found = param.dtype, param.device, param.stride(), param.storage_offset()
        if found != (local.dtype, local.device, self._stride, local.storage_offset()):
            new = nn.Parameter(self.from_local(local), param.requires_grad)
            vars(new).update(vars(param))
            torch.utils.swap_tensors(param, new)
            # torch 2.10 caches an embedding's mask without its dtype, and fails on finding the old.
            _redistribute._gen_transform_infos.cache_clear()
        param._local_tensor = local
        reattach_hooks(param)

    def take_back(self, local: torch.Tensor) -> bool:
        """Has `local` follow a swap of the tensor inside the parameter, if the new one fits.

        Even a `model.to(...)` that changes nothing makes one.
        """
        param = self.param
        found = param.device_mesh, param.placements, param.shape, param.dtype, param.device
        if found != (self.mesh, self.placements, self.shape, self._dtype, local.device):
            return False
        local.data = data_of(param._local_tensor)
        self.put_inside(local)
        return True
