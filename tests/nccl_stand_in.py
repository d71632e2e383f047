"""Sends CPU tensors down the backend's route for GPUs, with a second group in NCCL's place."""

from shardline._backend import backend, gpu_route
from shardline._job.rendezvous import Rendezvous

Plain = backend.Backend


class AllOnGpu(Plain):
    def _is_on_host(self, tensor):
        return False


def open_plain_group(backend_name, device, rendezvous, timeout, options):
    inner = Rendezvous(rendezvous.store, rendezvous.rank, rendezvous.job_ranks, "NCCL")
    return Plain(inner, "nccl", timeout.total_seconds(), None)


def stand_in_for_nccl(open_group=open_plain_group, backend_name="nccl"):
    """Before the first group is made."""
    AllOnGpu._backend_for = lambda self, device: backend_name
    backend.Backend = AllOnGpu
    gpu_route.open_group = open_group
