"""The `.grad` of a parameter that is a DTensor, with the norms that clipping needs.

torch's clipping gives all gradients to one operator, and stacks their norms. DTensor refuses that
for plain tensors beside its own, and for two meshes. So these gradients compute their norms
themselves: each local tensor's among the data ranks, and then one exchange for each dimension of
a mesh along which some are sharded.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate

from shardline._params.operators import leaves_of
from shardline._params.partitioned_tensor import PartitionedTensor, unscale
from shardline._params.tensors import local_of
from shardline._util.dynamo import hide_from_dynamo


class DistributedGradient(DTensor):
    """For a model whose gradients are not all on one mesh. Its norms are plain tensors."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is torch._amp_foreach_non_finite_check_and_unscale_:
            return unscale(*args)
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch._foreach_norm and _are_placed(args[0]):
                return cls._norms(*args, **kwargs)
            if func is torch.linalg.vector_norm and _is_one_norm(args, kwargs):
                return cls._norms([args[0]], *args[1:], **kwargs)[0]
            if name.startswith("_foreach_") and name.endswith("_") and _with_numbers(args, kwargs):
                return func(list(map(local_of, args[0])), *map(_number, args[1:]))
            if name in ("__reduce_ex__", "__deepcopy__"):  # A copy needs no Shardline.
                return func(args[0].detach(), *args[1:])
            result = func(*args, **kwargs)
            if type(result) is DTensor and isinstance(local_of(result), PartitionedTensor):
                result.__class__ = cls  # As in `p.grad = p.grad / 2`.
            return result

    @classmethod
    def _norms(
        cls, tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None
    ) -> list[torch.Tensor]:
        """Collective."""
        own = list(map(local_of, tensors))
        filled = [local for local in own if local.numel()]
        found = iter(torch._foreach_norm(filled, ord, dtype) if filled else ())
        neutral, kind = math.inf if ord < 0 else 0, dtype or torch.float32
        norms = [next(found) if t.numel() else t.new_full((), neutral, dtype=kind) for t in own]
        sharded: dict[dist.ProcessGroup, list[int]] = {}
        for place, tensor in enumerate(tensors):
            for dim, placement in enumerate(getattr(tensor, "placements", ())):
                if not placement.is_replicate():
                    sharded.setdefault(tensor.device_mesh.get_group(dim), []).append(place)
        for group, places in sharded.items():
            mine = torch.stack([norms[place].double() for place in places])
            rows = mine.new_empty(group.size() * len(places))
            dist.all_gather_into_tensor(rows, mine, group)
            rows = rows.view(-1, len(places))
            # The norm of order 0 counts elements.
            whole = rows.sum(0) if ord == 0 else torch.linalg.vector_norm(rows, ord, dim=0)
            for place, norm in zip(places, whole, strict=True):
                norms[place] = norm.to(norms[place].dtype)
        return norms


class OneMeshGradient(DistributedGradient):
    """For a model whose gradients are all on one mesh. Its norms are DTensors, as in PyTorch."""

    __slots__ = ()

    @classmethod
    def _norms(
        cls, tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None
    ) -> list[torch.Tensor]:
        norms = super()._norms(tensors, ord, dtype)
        meshes = {getattr(tensor, "device_mesh", None) for tensor in tensors}
        if len(meshes) > 1 or (mesh := meshes.pop()) is None:
            return norms
        return [DTensor.from_local(norm, mesh, [Replicate()] * mesh.ndim) for norm in norms]


def _are_placed(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether each local tensor has elements of the whole one, and not terms of a sum."""
    return not any(each.is_partial() for t in tensors for each in getattr(t, "placements", ()))


def _is_one_norm(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return len(args) in (1, 2) and kwargs.keys() <= {"ord", "dtype"} and _are_placed(args[:1])


def _with_numbers(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a `_foreach_` operator takes one list of tensors, and otherwise only numbers."""
    others = leaves_of(torch.Tensor, tuple(args[1:]), {})
    is_single = all(t.dim() == 0 and any(t is arg for arg in args) for t in others)
    return not kwargs and is_single and _are_placed(args[0])


def _number(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


hide_from_dynamo(DistributedGradient.__torch_function__)
