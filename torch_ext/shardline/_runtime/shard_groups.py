"""Sizes a mesh's shard groups as the options say, and refuses what cannot work together."""

import collections
import dataclasses
from collections.abc import Sequence

from shardline._job.mesh import Mesh
from shardline._options import Options


def with_shard_groups(mesh: Mesh, options: Options) -> Mesh:
    """All but the size "host", which needs the other ranks."""
    if not isinstance(options.shard_size, int):
        return mesh
    return _sized(mesh, options.shard_size, f"{options.name('shard_size')} is {options.shard_size}")


def _sized(mesh: Mesh, size: int, cause: str) -> Mesh:
    if mesh.has_shard_size and size != mesh.shard_size:
        raise ValueError(f"{cause}, but the mesh has {mesh.describe()}. Remove one of them")
    if mesh.data_ranks % size:
        raise ValueError(f"{cause}, which does not divide the {mesh.data_ranks} data rank(s)")
    return mesh.with_shard_size(size)


def secondary_size(mesh: Mesh, options: Options) -> int:
    """The size of the groups that keep a second set of shards, or 0 if there are none."""
    size = options.secondary_size
    return size if options.stage == 3 and 1 < size < mesh.data_ranks else 0


def on_hosts(mesh: Mesh, options: Options, hosts: Sequence[int], has_experts: bool) -> Mesh:
    """Makes the data ranks of a host neighbours, if the options ask for groups within hosts.

    `hosts` has a number for each of the mesh's ranks. All ranks get the same result or error.
    """
    if options.shard_size != "host" and not secondary_size(mesh, options):
        return mesh
    starts = range(0, mesh.size, mesh.data_ranks)
    parts = [hosts[start : start + mesh.data_ranks] for start in starts]
    order = _by_host(parts[0])
    # The pieces of a domain go by the present order, and so do the replicas of a given mesh.
    if not has_experts and not mesh.has_shard_size:
        ranks = tuple(mesh.job_ranks[start + rank] for start in starts for rank in order)
        samples = tuple(mesh.sample_indices[rank] for rank in order)
        rank = ranks.index(mesh.job_rank)
        mesh = dataclasses.replace(mesh, job_ranks=ranks, rank=rank, sample_indices=samples)
        parts = [[part[rank] for rank in order] for part in parts]
    if options.shard_size != "host":
        return mesh

    cause = f'{options.name("shard_size")} is "host"'
    sizes = sorted({size for part in parts for size in collections.Counter(part).values()})
    if len(sizes) > 1:
        raise ValueError(
            f"{cause}, but one host has {sizes[0]} data rank(s) and another has {sizes[-1]}. Start "
            "as many on each host, or give a number"
        )
    if any(_by_host(part) != sorted(order) for part in parts):
        raise ValueError(
            f"{cause}, but the data ranks of a host are not neighbours in the mesh. Number the "
            "job's ranks host by host, or give a number"
        )
    return _sized(mesh, sizes[0], f"{cause}, here {sizes[0]}")


def _by_host(hosts: Sequence[int]) -> list[int]:
    """The ranks, host by host. The first stays the first, since its values win."""
    firsts: dict[int, int] = {}
    places = [firsts.setdefault(host, rank) for rank, host in enumerate(hosts)]
    return sorted(range(len(hosts)), key=places.__getitem__)


def check_features(mesh: Mesh, options: Options, has_experts: bool) -> None:
    """Raises ValueError for two that cannot work together."""
    if mesh.stages > 1 and options.stage == 3:
        stage = 'The stage "auto" may be 3, which' if options.auto_stage else "Stage 3"
        raise ValueError(
            f"{stage} would gather the weights for each of a pipeline's micro-batches. "
            "Pass stage=0, 1 or 2"
        )
    has_replicas = mesh.replicas > 1 and options.stage > 0
    reordering = {
        "replicas": has_replicas,
        "experts": has_experts,
        "tensor parallelism": mesh.tensor_size > 1,
    }
    for feature, is_used in reordering.items():
        if is_used and options.reproducible:
            raise ValueError(
                f"{options.name('reproducible')} cannot be combined with {feature}, since the "
                f"order of the sums would depend on the mesh, which has {mesh.describe()}"
            )
    if size := secondary_size(mesh, options):
        cause = f"{options.name('secondary_size')} is {size}"
        if has_replicas:
            raise ValueError(
                f"{cause}, which shards the state over all data ranks, but the mesh has "
                f"{mesh.describe()}. Use one of the two"
            )
        _sized(dataclasses.replace(mesh, has_shard_size=False), size, cause)
