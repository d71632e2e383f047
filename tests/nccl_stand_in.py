"""Sends CPU tensors down the backend's route for GPUs, with a second group in NCCL's place."""

from shardline._comm import backend, gpu_route
from shardline._comm.meeting import Meeting

Plain = backend.Backend


class AllOnGpu(Plain):
    def _is_on_host(self, tensor):
        return False

    def _backend_for(self, device):
        return "nccl"


def open_plain_group(backend_name, device, store, rank, job_ranks, timeout, options):
    return Plain(Meeting(store, rank, job_ranks, "NCCL"), "nccl", timeout.total_seconds(), None)


def stand_in_for_nccl(open_group=open_plain_group):
    """Before the first group is made."""
    backend.Backend = AllOnGpu
    gpu_route.open_group = open_group
