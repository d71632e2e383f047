"""Finds an engine's mesh from the DeviceMesh that the user gave, and from those of the model."""

import dataclasses
import enum
import math
import sys
from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from shardline._job.grid import Grid, Line, lines_of, root_of
from shardline._job.mesh import Mesh


class Role(enum.IntEnum):
    """What the ranks along a dimension differ in. The engine's ranks are in this order."""

    STAGE = enum.auto()
    TENSOR = enum.auto()
    REPLICA = enum.auto()
    SHARD = enum.auto()
    CONTEXT = enum.auto()  # They shard too, and share a sample.


@dataclasses.dataclass(frozen=True)
class Dimension:
    role: Role
    ranks: Line


# The names of torchtitan, Accelerate, transformers and DeepSpeed.
_NAMES = {
    Role.STAGE: "pp",
    Role.TENSOR: "tp etp tensor_parallel",
    Role.REPLICA: "dp_replicate replicate",
    Role.SHARD: "dp dp_shard fsdp shard data_parallel dp_cp dp_shard_cp "
    "ep efsdp dp_shard_in_ep dp_shard_mod_ep",
    Role.CONTEXT: "cp sp sequence_parallel",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
# The ranks along these work on one model and one batch, so a slice cannot leave them out.
_INSEPARABLE = (Role.STAGE, Role.TENSOR, Role.CONTEXT)


def named_ranks(given: object) -> Sequence[int]:
    """The ranks that a call concerns, as far as `given` alone says. They hear of a bad mesh."""
    job = range(dist.get_world_size())
    if not isinstance(given, DeviceMesh):
        return job
    try:
        return find_mesh(None, given).job_ranks
    except ValueError:
        ranks = given.mesh.flatten().tolist() if given.get_coordinate() else [dist.get_rank()]
        return [rank for rank in ranks if rank in job]


def find_mesh(model: object, given: object, extra: Sequence[Dimension] = ()) -> Mesh:
    """`given` is the user's DeviceMesh or None, and `extra` has an adapter's own dimensions.

    Unless one of them names the data ranks, the engine has the whole job. Nothing here waits.
    """
    if given is not None and not isinstance(given, DeviceMesh):
        raise ValueError(f"`mesh` must be a DeviceMesh, not {type(given).__name__}")
    split = dict(_split_dimensions(model))
    job = range(dist.get_world_size())
    if given is None and not split and not extra:
        return Mesh.flat(job, dist.get_rank())

    meshes = [*dict.fromkeys(mesh for mesh, _ in split)]
    # A model with experts may have a second root, which lacks the tensor dimension.
    meshes.sort(key=lambda mesh: "tp" not in _names(root_of(mesh)))
    if given is not None:
        _check_fit(given, "the mesh")
        meshes.insert(0, given)
    dimensions = [*(_dimensions_of(given) if given is not None else ()), *extra]
    lines = [(lines_of(mesh)[dim], _names(mesh)[dim], what) for (mesh, dim), what in split.items()]
    known = [
        rank for line in (*(d.ranks for d in dimensions), *(x[0] for x in lines)) for rank in line
    ]
    has_job = given is None and all(dimension.role is not Role.SHARD for dimension in extra)
    grid = Grid.around(meshes, job if has_job else known)

    def joins(line: Line) -> bool:
        return (
            len(set(line).intersection(grid.span([d.ranks for d in dimensions]))) == 1 < len(line)
        )

    named = [found for mesh in meshes[:1] for found in _named_dimensions(root_of(mesh))]
    for dimension in named:
        if (has_job or dimension.role in _INSEPARABLE) and joins(dimension.ranks):
            dimensions.append(dimension)
    for line, name, _ in sorted(lines, key=lambda found: (-len(found[0]), found[0])):
        if (role := _ROLES.get(name, Role.TENSOR)) in _INSEPARABLE and joins(line):
            dimensions.append(Dimension(role, line))
    if has_job:
        rest = grid.across(grid.span([dimension.ranks for dimension in dimensions]))
        dimensions.insert(0, Dimension(Role.SHARD, rest))

    mesh = _assemble(grid, dimensions, named)
    for line, name, what in lines:
        _check_split(mesh, line, name, what)
    return mesh


def _check_split(mesh: Mesh, line: Line, name: str, what: str) -> None:
    """Only its name tells a dimension of experts from a tensor dimension, whose divisor differs."""
    split = f"{what} is split over the ranks {list(line)}{f' ({name!r})' * bool(name)}"
    if not set(mesh.job_ranks).issuperset(line):
        raise ValueError(
            f"{split}, but the engine's are {sorted(mesh.job_ranks)}. Experts must lie within the "
            "mesh that is passed, and a tensor dimension must be another dimension of its root"
        )
    is_for_experts = _ROLES.get(name) is Role.SHARD or name == "etp"
    if len(set(mesh.data_job_ranks).intersection(line)) > 1 and not is_for_experts:
        raise ValueError(
            f"{split}, which the engine's mesh has as data ranks. If they see the same data, name "
            "that dimension 'tp', and pass the mesh that it belongs to. If they see different data "
            "and hold experts, name it 'ep'"
        )


def _assemble(grid: Grid, dimensions: list[Dimension], named: list[Dimension]) -> Mesh:
    """The `named` dimensions of the root tell which ranks of a flattened one share a sample."""

    def size(*roles: Role) -> int:
        return math.prod(len(d.ranks) for d in dimensions if d.role in roles)

    ordered = sorted(dimensions, key=lambda dimension: min(dimension.role, Role.SHARD))
    job_ranks = grid.span([dimension.ranks for dimension in ordered])
    data = grid.span([dimension.ranks for dimension in ordered if dimension.role >= Role.REPLICA])
    contexts = (d.ranks for d in (*dimensions, *named) if d.role is Role.CONTEXT)
    shared = grid.span([line for line in dict.fromkeys(contexts) if set(data).issuperset(line)])
    firsts = {rank: copy[0] for copy in grid.copies(shared, data) for rank in copy}
    samples: dict[int, int] = {}
    return Mesh(
        job_ranks,
        job_ranks.index(dist.get_rank()),
        stages=size(Role.STAGE),
        tensor_size=size(Role.TENSOR),
        shard_size=size(Role.SHARD, Role.CONTEXT),
        sample_indices=tuple(samples.setdefault(firsts[rank], len(samples)) for rank in data),
        has_shard_size=size(Role.REPLICA) > 1,
    )


def _check_fit(mesh: DeviceMesh, what: str) -> None:
    ranks, size = root_of(mesh).mesh.flatten().tolist(), dist.get_world_size()
    if outside := [rank for rank in ranks if not 0 <= rank < size]:
        raise ValueError(f"{what} has rank {outside[0]}, but the job has {size} rank(s)")
    if mesh.get_coordinate() is None:
        raise ValueError(
            f"rank {dist.get_rank()} is not in {what}, which has the ranks {ranks}. Only the ranks "
            "of a mesh take part in its engine"
        )


def _names(mesh: DeviceMesh) -> Sequence[str]:
    return mesh.mesh_dim_names or [""] * mesh.ndim


def _named_dimensions(mesh: DeviceMesh) -> list[Dimension]:
    named = zip(_names(mesh), lines_of(mesh), strict=True)
    return [Dimension(_ROLES[name], line) for name, line in named if name in _ROLES]


def _dimensions_of(given: DeviceMesh) -> list[Dimension]:
    """Those with other names are as `fully_shard` takes them: of two, the first replicates."""
    names, lines = _names(given), lines_of(given)
    data = [dim for dim, name in enumerate(names) if _ROLES.get(name) not in _INSEPARABLE]
    roles = [_ROLES.get(name) for name in names]
    if None in roles and len(data) > 2:
        raise ValueError(
            f"the mesh has the shape {tuple(given.shape)} and the names {given.mesh_dim_names}. "
            "One dimension shards, and of two the first replicates. For more, name them pp, "
            "dp_replicate, dp_shard, cp, ep or tp"
        )
    unnamed = dict(zip(reversed(data), (Role.SHARD, Role.REPLICA), strict=False))
    return [Dimension(roles[dim] or unnamed[dim], line) for dim, line in enumerate(lines)]


def _split_dimensions(model: object) -> Iterator[tuple[tuple[DeviceMesh, int], str]]:
    """Each dimension of a mesh that the model is spread over, and what in the model says so."""
    if not isinstance(model, nn.Module):
        return
    seen: set[tuple[DeviceMesh, int]] = set()
    for what, mesh, dims in _meshes_of(model):
        for dim in dims:
            if (mesh, dim) not in seen:
                _check_fit(mesh, f"the mesh of {what}")
                seen.add((mesh, dim))
                yield (mesh, dim), what


def _meshes_of(model: nn.Module) -> Iterator[tuple[str, DeviceMesh, list[int]]]:
    for module in model.modules():  # transformers' `tp_plan` may leave plain local tensors.
        if isinstance(mesh := vars(module).get("_device_mesh"), DeviceMesh):
            is_tp = mesh.ndim == 1 and "_tp_size" in vars(module)
            dims = [d for d, name in enumerate(_names(mesh)) if name == "tp" or is_tp]
            yield f"the {type(module).__name__}", mesh, dims
    # Without the module there are none, and importing it takes long.
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    for name, param in model.named_parameters() if dtensor else ():
        if dtensor and isinstance(param, dtensor):
            placements = param.placements
            dims = [
                d for d, p in enumerate(placements) if len(placements) == 1 or not p.is_replicate()
            ]
            yield f"parameter {name!r}", param.device_mesh, dims
