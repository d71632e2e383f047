"""Finds the mesh that DeepSpeed's `mpu`, `mesh_param` and keys for parallelism describe."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardline._config import file as config_file
from shardline._config import keys as config_keys
from shardline._config import value_types
from shardline._job.mesh import Mesh
from shardline._session.meshes import Dimension, Role, find_mesh

_DATA, _SEQUENCE = "data_parallel_size", "sequence_parallel_size"
_TENSOR = "tensor_parallel.autotp_size"
# An `mpu` has `get_<name>_group` for one of each role's names, or lacks that dimension.
_GROUPS = {
    Role.STAGE: ("pipeline_model_parallel", "pipe_parallel"),
    Role.TENSOR: ("tensor_model_parallel", "slice_parallel", "model_parallel"),
    Role.SHARD: ("data_parallel",),
    Role.CONTEXT: ("sequence_parallel",),
}


class Parallelism:
    """The arguments of `initialize` that say how ranks share the work, apart from `mesh`."""

    def __init__(self, config: Any, mpu: Any = None, mesh_param: Any = None) -> None:
        self.mpu, self.config = mpu, config
        self._mesh_param = mesh_param
        self._sizes: dict[str, int] = {}
        # A bad config is reported when the ranks have met.
        with contextlib.suppress(ValueError):
            # It is read only once, since it may be a pipe.
            raw = config if isinstance(config, Mapping) else config_file.load(config)
            self.config, raw = (raw, raw) if isinstance(raw, Mapping) else (config, {})
            names = (_DATA, _SEQUENCE, "tensor_parallel")
            given = config_keys.read({name: raw[name] for name in names if name in raw})
            keys = (key for key in (_DATA, _SEQUENCE, _TENSOR) if isinstance(given.get(key), int))
            self._sizes = {key: given[key] for key in keys}

    @property
    def tensor_size(self) -> int:
        """Over how many ranks the config wants the model split."""
        return max(self._sizes.get(_TENSOR, 1), 1)

    def find_mesh(self, model: object, given: object) -> Mesh:
        """As `find_mesh`. The sizes make a mesh if nothing else does, and must agree with it."""
        sizes = {f"config key {key!r}": (key, size) for key, size in self._sizes.items()}
        if self._mesh_param is not None:
            pair = zip((_DATA, _SEQUENCE), _pair(self._mesh_param), strict=True)
            sizes |= {f"`mesh_param[{index}]`": found for index, found in enumerate(pair)}
        if self.mpu is not None and given is not None:
            raise ValueError("initialize takes `mesh` or `mpu`, not both")
        if self.mpu is not None:
            extra = dimensions_of(self.mpu)
        else:
            extra = _consecutive(sizes) if given is None else []
        mesh = find_mesh(model, given, extra)
        if mesh.stages > 1:
            raise ValueError(
                f"the mesh has {mesh.describe()}, but pipelines train through shardline.shard and "
                "torch.distributed.pipelining"
            )
        found = {_DATA: mesh.samples, _SEQUENCE: mesh.context_size, _TENSOR: mesh.tensor_size}
        for name, (key, size) in sizes.items():
            if found[key] != size:
                raise ValueError(
                    f"{name} is {size}, but the {mesh.size} rank(s) of the mesh have "
                    f"{mesh.samples} sample(s) at a time, with {mesh.context_size} sequence-"
                    f"parallel and {mesh.tensor_size} tensor-parallel rank(s) to each"
                )
        return self._with_divisor(mesh) if given is None else mesh

    def _with_divisor(self, mesh: Mesh) -> Mesh:
        """DeepSpeed adds up the gradients of a sample's ranks, and losses are written to match.

        The key `sequence_parallel_size` alone changes only the batch size there.
        """
        has_both_keys = _DATA in self._sizes and _SEQUENCE in self._sizes
        asked = self.mpu is not None or self._mesh_param is not None or has_both_keys
        return dataclasses.replace(mesh, sums_context=asked and mesh.context_size > 1)

    def make_device_mesh(self, mesh: Mesh, given: Any, device_type: str) -> DeviceMesh | None:
        """Collective, once the ranks agree. It has the process groups that sizes alone lack."""
        sized = self._mesh_param is not None or _SEQUENCE in self._sizes
        if given is not None or self.mpu is not None or not sized:
            return given  # type: ignore[no-any-return]
        sizes = {"data_parallel": mesh.samples, "sequence_parallel": mesh.context_size}
        sizes |= {"tensor_parallel": mesh.tensor_size} if mesh.tensor_size > 1 else {}
        return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _pair(mesh_param: Any) -> list[int]:
    if not isinstance(mesh_param, list | tuple) or len(mesh_param) != 2:
        raise ValueError(
            "`mesh_param` must be the data-parallel and the sequence-parallel size, not "
            f"{value_types.shown(mesh_param)}. A DeviceMesh goes in `mesh`"
        )
    return [
        value_types.checked("a size in `mesh_param`", value_types.whole(1), n) for n in mesh_param
    ]


def _consecutive(sizes: dict[str, tuple[str, int]]) -> list[Dimension]:
    """Neighbours in the job are tensor-parallel, and runs of such groups share a sample."""
    rank, ranks, stride, dimensions = dist.get_rank(), dist.get_world_size(), 1, []
    named = {key: (name, size) for name, (key, size) in sizes.items()}
    for key, role in ((_TENSOR, Role.TENSOR), (_SEQUENCE, Role.CONTEXT)):
        name, size = named.get(key, ("", 1))
        if ranks % (stride * size):
            raise ValueError(f"{name} is {size}, which does not divide {ranks // stride} rank(s)")
        if size > 1:
            first = rank - rank // stride % size * stride
            dimensions.append(Dimension(role, tuple(range(first, first + size * stride, stride))))
        stride *= size
    return dimensions


def dimensions_of(mpu: Any) -> list[Dimension]:
    """Without a data-parallel group, the rest of the job has that role."""
    dimensions = []
    for role, names in _GROUPS.items():
        name = next((name for name in names if hasattr(mpu, f"get_{name}_group")), None)
        if name is None:
            continue
        # A dimension of one rank may have no group.
        if getattr(mpu, f"get_{name}_world_size", int)() == 1:
            dimensions.append(Dimension(role, (dist.get_rank(),)))
            continue
        group = getattr(mpu, f"get_{name}_group")()
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                f"`mpu.get_{name}_group()` must give a process group that has this rank, not "
                f"{value_types.shown(group)}"
            )
        dimensions.append(Dimension(role, tuple(dist.get_process_group_ranks(group))))
    if not dimensions:
        raise ValueError(
            "`mpu` must have get_data_parallel_group and get_model_parallel_group, or "
            f"get_sequence_parallel_group, and {value_types.shown(mpu)} has none of them"
        )
    # That of DeepSpeed's Ulysses also gives its sequence-parallel ranks as the model-parallel ones.
    shared = [d.ranks for d in dimensions if d.role is Role.CONTEXT]
    return [d for d in dimensions if d.role is not Role.TENSOR or d.ranks not in shared]
