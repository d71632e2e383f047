"""Finds torch's process group for some of the job's ranks."""

from collections.abc import Collection

import torch.distributed as dist
from torch.distributed.distributed_c10d import _world


def group_of(job_ranks: Collection[int], device_type: str) -> dist.ProcessGroup:
    """Collective over `job_ranks`, unless they have a group for that device, as a mesh's do.

    Ranks make their groups in one order, so they all find the same.
    """
    wanted = set(job_ranks)
    # Gloo takes CUDA tensors too, but through the host.
    avoided = "gloo" if device_type != "cpu" and dist.get_backend() != "gloo" else None
    for group in (
        group for group, ranks in _world.pg_group_ranks.items() if ranks.keys() == wanted
    ):
        devices = {device.type for device in group._device_types}
        if device_type in devices and dist.get_backend(group) != avoided:
            return group
    return dist.new_group(sorted(wanted), use_local_synchronization=True)  # type: ignore[no-any-return]


def existing_group(job_ranks: Collection[int]) -> dist.ProcessGroup:
    """For a rank that may be the only one to ask. It is the oldest group of these ranks."""
    wanted = set(job_ranks)
    for group, ranks in _world.pg_group_ranks.items():
        if ranks.keys() == wanted:
            return group
    raise RuntimeError(
        f"there is no process group of the ranks {sorted(wanted)}. Make one on every rank, with "
        "torch.distributed.new_group or a DeviceMesh's _flatten"
    )
