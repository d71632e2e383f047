"""Finds out which region of each parameter this rank has, and which ranks have the same."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardline._job.grid import coordinates
from shardline._job.mesh import Mesh
from shardline._params.region import Range, Region
from shardline._params.tensors import is_distributed, local_of

# A dimension of a tensor, the number of matrices that are packed along it, the number of ranks
# that share each of those, and this rank's place among them.
_Cut = tuple[int, int, int, int]


class Place(NamedTuple):
    """As in `Entry`."""

    region: Region | None
    duplicate: bool
    pieces: tuple[int, ...] | None
    copies: tuple[int, ...]


class Places:
    """Those of a model's tensors on an engine's mesh. It needs no other rank."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._ranks = (*mesh.tensor_job_ranks, *mesh.data_job_ranks)
        self._coordinates: dict[tuple[object, int], tuple[int, ...]] = {}

    def of(self, what: str, tensor: Any) -> Place:
        """Raises ValueError for one that lies on the ranks in a way that cannot train."""
        mesh = self._mesh
        if not is_distributed(tensor):
            region = _marked_region(what, tensor, mesh)
            copies = (mesh.job_rank,) if region else mesh.tensor_job_ranks
            return Place(region, copies[0] != mesh.job_rank, None, copies)
        _check(what, tensor)
        columns = {dim: self._along(tensor.device_mesh, dim) for dim in _sharded_dims(tensor)}
        shards = [tuple(column[i] for column in columns.values()) for i in range(len(self._ranks))]
        own, of_data = shards[mesh.tensor_rank], shards[mesh.tensor_size :]
        copies = tuple(r for i, r in enumerate(mesh.tensor_job_ranks) if shards[i] == own)
        for dim, column in columns.items():
            if len(set(column[mesh.tensor_size :])) > 1:
                _check_even(what, tensor, dim)
        numbers = {shard: number for number, shard in enumerate(dict.fromkeys(of_data))}
        pieces = tuple(numbers[shard] for shard in of_data) if len(numbers) > 1 else None
        return Place(region_of(tensor), copies[0] != mesh.job_rank, pieces, copies)

    def _along(self, device_mesh: Any, dim: int) -> tuple[int, ...]:
        if (device_mesh, dim) not in self._coordinates:
            self._coordinates[device_mesh, dim] = coordinates(device_mesh, dim, self._ranks)
        return self._coordinates[device_mesh, dim]


def region_of(tensor: Any) -> Region | None:
    """That of a DTensor's local tensor. None for a tensor that is all here."""
    if not is_distributed(tensor):
        return None
    mesh, placements = tensor.device_mesh, tensor.placements
    packs = [getattr(placement, "split_factor", 1) for placement in placements]
    cuts = [
        (placements[dim].dim, packs[dim], mesh.size(dim), mesh.get_coordinate()[dim])
        for dim in _sharded_dims(tensor)
    ]
    return _region(tuple(tensor.shape), cuts) if cuts else None


def whole_of(tensor: Any) -> torch.Tensor:
    """Collective for an fp32 DTensor, whose `full_tensor` may fail if the shards are packed."""
    local: torch.Tensor = local_of(tensor)
    if (region := region_of(tensor)) is None:
        return local
    region.paste(local, whole := local.new_zeros(region.shape))
    for dim in _sharded_dims(tensor):  # Adding zeros to integers keeps every bit.
        dist.all_reduce(whole.view(torch.int32), group=tensor.device_mesh.get_group(dim))
    return whole


def _marked_region(what: str, tensor: Any, mesh: Mesh) -> Region | None:
    """Megatron's layers keep plain local tensors, and say in attributes how they are split."""
    if getattr(tensor, "allreduce", True) is False and mesh.data_ranks > 1:
        raise ValueError(
            f"{what} is marked as one rank's expert (`allreduce` is False), but all data ranks "
            "would share its values. Make the experts DTensors on a dimension named 'ep'"
        )
    marks = ("tensor_model_parallel", "model_parallel") if mesh.tensor_size > 1 else ()
    if not any(getattr(tensor, mark, False) for mark in marks):
        return None
    dim: Any = getattr(tensor, "partition_dim", None)
    packs = getattr(tensor, "partition_stride", 1)
    if dim not in range(-tensor.dim(), tensor.dim()) or packs < 1 or tensor.shape[dim] % packs:
        raise ValueError(
            f"{what} is marked as split over the tensor ranks, but its `partition_dim` ({dim}) and "
            f"`partition_stride` ({packs}) do not say how its shape {list(tensor.shape)} is"
        )
    shape = list(tensor.shape)
    shape[dim] *= mesh.tensor_size
    return _region(tuple(shape), [(dim, packs, mesh.tensor_size, mesh.tensor_rank)])


def _region(shape: tuple[int, ...], cuts: list[_Cut]) -> Region:
    ranges: list[tuple[Range, ...]] = [((0, size),) for size in shape]
    for dim, packs, count, place in cuts:
        matrices = (_chunk(ranges[dim], packs, pack) for pack in range(packs))
        ranges[dim] = sum((_chunk(matrix, count, place) for matrix in matrices), ())
    return Region(shape, tuple(ranges))


def _chunk(ranges: tuple[Range, ...], count: int, number: int) -> tuple[Range, ...]:
    """One of the pieces into which `torch.chunk` cuts these indices. The last may be empty."""
    step = -(-sum(end - begin for begin, end in ranges) // count)
    starts = itertools.accumulate((end - begin for begin, end in ranges), initial=0)
    cut = (
        (max(begin, begin + number * step - start), min(end, begin + (number + 1) * step - start))
        for (begin, end), start in zip(ranges, starts, strict=False)
    )
    return tuple((begin, end) for begin, end in cut if begin < end)


def _sharded_dims(tensor: Any) -> list[int]:
    """The dimensions of its mesh along which the ranks have different local tensors."""
    placed = enumerate(tensor.placements)
    return [
        dim for dim, each in placed if hasattr(each, "dim") and tensor.device_mesh.size(dim) > 1
    ]


def _check(what: str, tensor: Any) -> None:
    if tensor.device_mesh.get_coordinate() is None:
        raise ValueError(f"{what} is a DTensor on a mesh that does not have this rank")
    if not all(each.is_replicate() or hasattr(each, "dim") for each in tensor.placements):
        raise ValueError(
            f"{what} has the placements {tensor.placements}; only Shard and Replicate are supported"
        )
    region, found = region_of(tensor), tuple(tensor._local_tensor.shape)
    if found != (wanted := region.local_shape if region else tuple(tensor.shape)):
        raise ValueError(
            f"{what} has a local tensor of the shape {list(found)}, but its shape and placements "
            f"make that {list(wanted)}. Give DTensor.from_local the `shape` and the `stride`"
        )


def _check_even(what: str, tensor: Any, dim: int) -> None:
    """The data ranks along `dim` of its mesh must have local tensors of one size."""
    axes = {d: tensor.placements[d].dim % tensor.dim() for d in _sharded_dims(tensor)}
    count = torch.Size(tensor.device_mesh.size(d) for d in axes if axes[d] == axes[dim]).numel()
    if (size := tensor.shape[axes[dim]]) % count:
        raise ValueError(
            f"{what} has {size} experts along its dimension {axes[dim]}, which {count} ranks "
            "cannot share evenly. Each needs the same number"
        )
